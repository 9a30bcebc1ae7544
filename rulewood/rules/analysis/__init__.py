"""Exact analysis of the input regions that rules cover."""
