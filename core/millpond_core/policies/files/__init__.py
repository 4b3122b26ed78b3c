"""A policy as a file: saved, loaded, exported, or taken as the start of another."""
