"""The argument checks and plain-PyTorch references of the packed formats."""
