"""Derived features: an encoding stage that computes model inputs from the fields that callers send."""
