"""The gRPC handlers. Everything here runs on the event loop, which only moves bytes."""
