"""Scorers, which rank and mark the windows of a table."""
