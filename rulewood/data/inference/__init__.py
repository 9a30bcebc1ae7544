"""Schema inference: column types, roles, exclusions and the target."""
