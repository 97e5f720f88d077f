"""Answering a step for token logs: from the state cache, or else from the daemon."""
