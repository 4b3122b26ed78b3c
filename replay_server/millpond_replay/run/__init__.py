"""The run that a server holds: its settings, policies, seeds and episodes."""
