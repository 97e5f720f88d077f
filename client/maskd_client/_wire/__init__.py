"""What the client and the daemon share: the messages, and how bytes are laid out."""
