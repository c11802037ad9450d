"""Records a function of tensors, rewrites it and runs it again. Knows no host."""
