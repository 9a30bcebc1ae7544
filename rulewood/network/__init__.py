"""A feed-forward neural network, trained by back-propagation."""
