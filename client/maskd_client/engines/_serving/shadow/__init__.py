"""Shadow mode: the stock backend serves, and maskd says what it would have done."""
