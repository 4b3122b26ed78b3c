"""The window table: a ring of steps, priorities over its windows, and archives."""
