"""Lets a policy act in a vector of environments, on the host or on a simulator's device."""
