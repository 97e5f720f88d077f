"""Staying connected to a daemon, and carrying messages to it and back."""
