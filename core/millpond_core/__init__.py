"""What the three services share: the data model, the wire format, the client and policies."""
