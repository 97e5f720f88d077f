"""Compiling and matching with llguidance."""
