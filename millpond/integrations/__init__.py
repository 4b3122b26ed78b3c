"""Adapters that let other libraries use Millpond. Each needs its own library."""
