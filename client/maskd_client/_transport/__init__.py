"""Keeping the daemon up to date with the token logs, across connections."""
