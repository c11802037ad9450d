"""Installs the ops in PyTorch: schemas, gradients, batching, sharding and lowerings."""
