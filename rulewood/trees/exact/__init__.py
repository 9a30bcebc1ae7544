"""The ID3, C4.5 and CART learners, which evaluate every threshold."""
