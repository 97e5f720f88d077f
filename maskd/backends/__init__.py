"""Grammar libraries behind one small interface. Only child processes import them."""
