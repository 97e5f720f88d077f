"""The `maskd` command: one file per subcommand."""
