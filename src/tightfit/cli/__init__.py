"""The `tightfit` command. Each module here adds one subcommand."""
