"""The replay server: tables, flow control and the gRPC service."""
