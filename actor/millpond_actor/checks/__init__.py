"""Finds faults in a simulator and in its steps. Actors and `check-env` share these checks."""
