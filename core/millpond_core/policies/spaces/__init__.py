"""Observation and action spaces: their entries, the roles of those, and their stored form.

All but `deployment` can be imported without torch.
"""
