"""Statistics: metrics, feature scores, contingency tables, bin thresholds and special functions."""
