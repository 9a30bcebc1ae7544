"""The rule language: grammar, parser, name binding and formatting."""
