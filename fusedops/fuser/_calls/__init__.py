"""From PyTorch's calls to a graph's nodes."""
