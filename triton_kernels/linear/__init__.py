"""Products with a packed weight, on tensor cores."""
