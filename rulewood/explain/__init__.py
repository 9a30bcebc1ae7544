"""Explanations: reason codes, Shapley values and counterfactuals."""
