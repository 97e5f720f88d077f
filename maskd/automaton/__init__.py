"""A grammar as an automaton over bytes, for state ids, token budgets and distinct keys."""
