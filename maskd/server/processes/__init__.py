"""Each tokenizer's child processes: its workers, its compilers and its deriver."""
