"""Database access: engines, transactions, catalog tables and migrations."""
