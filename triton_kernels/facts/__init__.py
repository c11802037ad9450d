"""Facts that C++, Triton and Python share. headers.py writes the C++ from them."""
