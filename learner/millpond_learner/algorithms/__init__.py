"""The interface of an algorithm, and the built-in ones."""
