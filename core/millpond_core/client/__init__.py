"""The synchronous client. Only `connection` and `handshake` can be imported without torch."""
