"""The tokenizers and compiled grammars that all clients share."""
