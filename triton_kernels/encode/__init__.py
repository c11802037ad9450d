"""Dense weights to packed ones. facts/encoders.py explains the steps."""
