"""The process that derives states for clients' caches, off the path of steps."""
