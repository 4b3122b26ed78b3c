"""Experiment trackers: the interface, and those that are built in."""
