"""The packed checkpoint formats: one kernel, and a decoder per format."""
