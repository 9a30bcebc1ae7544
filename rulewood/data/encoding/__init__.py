"""Encoding of Polars columns as the numeric arrays that learners and scorers read."""
