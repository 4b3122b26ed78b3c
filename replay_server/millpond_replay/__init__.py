"""The replay server. docs/architecture.md shows its threads, and how its folders fit together."""
