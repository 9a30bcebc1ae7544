"""Model verification, fairness analysis, drift monitoring and model comparison."""
