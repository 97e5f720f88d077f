"""The worker and compiler processes of each tokenizer."""
