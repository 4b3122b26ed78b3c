"""The synchronous client. Only `connection` can be imported without torch."""
