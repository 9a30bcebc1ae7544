"""Synchronous and asynchronous gRPC clients."""
