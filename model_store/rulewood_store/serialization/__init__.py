"""Conversion between models and their SQL rows."""
