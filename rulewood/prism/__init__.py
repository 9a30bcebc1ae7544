"""PRISM: rules grown from attribute-value pairs, a class at a time."""
