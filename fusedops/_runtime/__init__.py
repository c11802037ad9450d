"""Loading the binary, compiling missing kernels, and reporting what ran."""
