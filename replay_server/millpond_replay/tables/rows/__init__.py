"""Where a table keeps its steps: rows of fields, on the host or on a GPU."""
