"""What `maskd eval` measures: how a constraint changes a model's answers."""
