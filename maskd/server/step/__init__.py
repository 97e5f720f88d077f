"""One step in the server, from its request to its replies."""
