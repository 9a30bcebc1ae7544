"""One module for each command, imported only when the command runs.

Each module defines `run_command`. Its docstring, if it has one, replaces the summary in `main.COMMANDS`
as the command's help text.
"""
