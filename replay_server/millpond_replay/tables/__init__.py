"""The kinds of table, and the one interface, `Store`, through which a server uses them."""
