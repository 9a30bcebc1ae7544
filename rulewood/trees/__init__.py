"""Decision trees, which become one rule per root-to-leaf path."""
