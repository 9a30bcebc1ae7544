"""Server processes: startup, shutdown and worker supervision."""
