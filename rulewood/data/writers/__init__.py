"""Table writers, one module for each output format."""
