"""The model registry: immutable versions, aliases and their history."""
