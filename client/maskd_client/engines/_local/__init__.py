"""What the modules for engines in the caller's own process share."""
