"""Formatting of command results for the terminal and as JSON.

Every JSON key is written out here, so renaming a Python field cannot change the output of `--json`.
"""
