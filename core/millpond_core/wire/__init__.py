"""How chunks, batches and errors travel over gRPC. It needs NumPy, and not torch."""
