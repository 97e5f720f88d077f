"""Compiling and matching with xgrammar."""
