"""A grammar as an automaton over bytes, and the shortest way to end from each state."""
