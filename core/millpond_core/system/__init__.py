"""Addresses, access, files, metrics, plugins and settings. Nothing here imports NumPy."""
