"""Writing a window table as a Minari dataset."""
