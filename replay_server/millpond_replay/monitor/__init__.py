"""The status and the Prometheus metrics. Neither ever waits for the table thread."""
