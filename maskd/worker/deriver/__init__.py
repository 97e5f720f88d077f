"""The deriver: the process that computes states for clients' state caches. No step waits for it."""
