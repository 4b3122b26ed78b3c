"""Actors: environment vectors and the acting loop."""
