"""Table input and output, schema inference and column encoding."""
