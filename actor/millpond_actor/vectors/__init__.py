"""Environment vectors behind one small interface."""
