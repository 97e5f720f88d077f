"""What the automaton says of a whole vocabulary's tokens at once."""
