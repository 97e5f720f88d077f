"""A tool's arguments in a model's own syntax. Only the layout differs from any other schema."""
