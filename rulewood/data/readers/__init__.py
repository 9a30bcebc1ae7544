"""Table readers, one module for each input format."""
