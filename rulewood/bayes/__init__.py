"""Naive Bayes over count tables."""
