"""Reading, lowering and routing a grammar. Pure functions."""
