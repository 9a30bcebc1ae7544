"""Transports, which decode a request, call the runtime and encode the response."""
