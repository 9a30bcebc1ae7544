"""Out-of-sample evaluation: folds, metrics, curves and cut-off tables."""
