"""Takes batches from the server to an algorithm."""
