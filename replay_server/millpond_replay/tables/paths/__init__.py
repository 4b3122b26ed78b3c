"""The path table: on-policy steps with their advantages, each served once."""
