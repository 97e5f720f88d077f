"""What `maskd check` finds out about a grammar."""
