"""Losses, returns and operations on batches, as pure functions."""
