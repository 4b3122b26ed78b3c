"""The table thread: sessions, credit, and the routing of chunks and batches.

Start at `broker`. A conversation turns one call's messages into calls of `writers` or `samplers`,
which only note them in a session. `Broker.pump` then stores chunks, grants credit, and has each
table's feed form batches. "The stream of batches" in docs/architecture.md defines the words.
"""
