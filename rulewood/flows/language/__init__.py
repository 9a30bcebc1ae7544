"""The language of flows and policies: one statement per line, with expressions inside."""
