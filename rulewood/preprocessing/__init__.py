"""Imputation, clipping, discretization, merging and rescaling. A model applies them to raw inputs itself."""
