"""The child processes: workers, which hold matchers, and compilers."""
