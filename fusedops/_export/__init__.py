"""Writes checkpoints for other tools: quantized anew, or with an adapter merged in."""
