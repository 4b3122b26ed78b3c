"""The only modules that reach inside Gymnasium's objects. Check them when Gymnasium is upgraded.

Each says why no public call would do, and has a test against Gymnasium's plain behaviour.
"""
