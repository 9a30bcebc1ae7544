"""The OpenAPI 3.1 description of the HTTP routes."""
