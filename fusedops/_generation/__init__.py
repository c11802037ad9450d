"""Fits replay into transformers' `generate`. Names no architecture."""
