"""Policies. Only `settings` can be imported without torch."""
