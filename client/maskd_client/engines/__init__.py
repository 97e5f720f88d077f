"""One module per inference engine. Each imports its engine, so import them by name."""
