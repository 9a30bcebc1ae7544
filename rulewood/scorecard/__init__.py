"""Scorecards: a few rules whose points add up."""
