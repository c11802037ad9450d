"""The typed graph, and the elementwise operations of its nodes."""
