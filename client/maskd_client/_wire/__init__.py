"""What the client and the daemon share: the messages, their layout, and the key reader."""
