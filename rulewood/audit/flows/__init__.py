"""Checks, diffs and monitoring of flows, computed policies and derived features."""
