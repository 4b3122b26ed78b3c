"""Turns the steps that a driver has taken into the chunks that an actor sends."""
