"""What the services share: field specs, the codec, the client and policies."""
