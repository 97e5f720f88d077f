"""A tokenizer's vocabulary, and how its tokens relate to bytes."""
