"""Distributed training and scoring on Dask. Dask is imported only when a scheduler is given."""
