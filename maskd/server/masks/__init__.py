"""A session's mask table, and how its rows reach the client."""
