"""Masks in the client: holding them, and applying them to logits."""
