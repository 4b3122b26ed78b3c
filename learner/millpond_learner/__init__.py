"""Learners: losses, algorithms and the learning loop."""
