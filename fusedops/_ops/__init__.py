"""One module per family of ops. Each adds its rows to the registry."""
