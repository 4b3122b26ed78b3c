"""Reading and checking a whole config."""
