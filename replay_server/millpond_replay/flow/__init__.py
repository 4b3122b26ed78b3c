"""The table thread: sessions, credit, and the routing of chunks and batches."""
