"""Reading a customer's features from a SQL table by key."""
