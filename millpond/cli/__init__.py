"""The `millpond` command."""

from millpond.cli.commands import app, main

__all__ = ["app", "main"]
