"""Policies. Only `settings` and `inputs` can be imported without torch."""
