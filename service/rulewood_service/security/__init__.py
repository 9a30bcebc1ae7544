"""Authentication, authorization and TLS settings."""
