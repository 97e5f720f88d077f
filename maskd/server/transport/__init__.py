"""The protocol's calls, and the sockets that carry them."""
