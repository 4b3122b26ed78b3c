"""The learner: it takes batches from a replay server, trains a policy and publishes it.

`loop.py` is the place to start. `algorithms/` says what an update does with its batches.
"""
