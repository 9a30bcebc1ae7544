"""Benchmarks of Rulewood against peer libraries. Each module that defines `run_benchmark()` is a topic."""
