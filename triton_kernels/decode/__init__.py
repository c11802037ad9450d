"""The decoders of the packed formats, and the kernel that stores what they give."""
