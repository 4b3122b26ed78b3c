"""Starting and watching the services as processes."""
