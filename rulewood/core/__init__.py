"""Core types and interfaces: schema, dataset, predictor, scorer, learner and result. Imports no Polars."""
