"""What programs import from `maskd`."""
