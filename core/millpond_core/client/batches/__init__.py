"""How batches reach a sampler, from one table or several, on one server or on shards.

From the bottom up: an `Inbox` speaks the protocol for one table on one server. A `Source` has the
inboxes of one table, which are several if it has shards. The `Merger` has a source for each table
of a mix. `StreamSampler` waits on the merger, and a `SampleCall` ties each inbox to the network.

Only those last two have threads and a clock, so a seeded rig can drive all the rest.
"""
