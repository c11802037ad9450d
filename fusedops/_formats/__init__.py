"""Packed weights: their checks, their references and `PackedWeight`."""
