"""The shortest way to end an output from any point of a grammar, which token budgets need."""
