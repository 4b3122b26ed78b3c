"""How batches reach a sampler, from one table or several, on one server or on shards.

Only `stream_sampler` has threads and a clock, so a seeded rig can drive all the rest.
"""
