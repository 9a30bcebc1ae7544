"""The `rulewood` command. Each subcommand parses its arguments, calls one operation and prints the result."""
