"""Drafts for speculative decoding: learning them, and making them on the host or on a device."""
