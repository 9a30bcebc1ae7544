"""Campaign audience selection: rank customers by propensity and select the top k."""
