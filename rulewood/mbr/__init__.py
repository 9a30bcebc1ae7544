"""Memory-based reasoning (MBR): k-nearest neighbors over stored reference rows."""
