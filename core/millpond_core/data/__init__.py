"""Specs, chunks, batches, nested trees and compression. It needs NumPy, and not torch."""
