"""One sequence inside a worker."""
