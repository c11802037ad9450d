"""A packed weight as a tensor, which hosts take for a frozen parameter of the dense shape."""

from . import reading, sharding, writing  # noqa: F401  They fill the tensor's table of rules.
