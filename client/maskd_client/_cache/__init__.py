"""The state cache, which answers most steps without the daemon, and the compiled grammars."""
