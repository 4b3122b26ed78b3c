"""Snapshots of a whole server: their frames, file, folder, contents and timing."""
