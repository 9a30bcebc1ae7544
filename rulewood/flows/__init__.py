"""The decision engine. It runs flows, and policies, which are flows with one implicit model."""
