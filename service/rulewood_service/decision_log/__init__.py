"""The server's side of the decision log: the local journal, and shipping it to the store."""
