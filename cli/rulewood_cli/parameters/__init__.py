"""Command-line arguments and flags, and their correspondence to the library's options."""
