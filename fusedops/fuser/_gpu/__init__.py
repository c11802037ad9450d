"""From loops to Triton source."""
