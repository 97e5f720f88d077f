"""`maskd generate --input FILE --output FILE`: a prompt for each row, and a result for each."""
