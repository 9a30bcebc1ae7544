"""Conditions, rule sets, their text and the compiled matcher."""
