"""Messages of the package `rulewood.v1`, written by proto/generate.py."""
