"""Workflows that fit models from a table: train, update, evaluate, compare and profile."""
