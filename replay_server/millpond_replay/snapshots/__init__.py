"""Snapshots of a whole server: what they hold, their files, and when they are taken."""
