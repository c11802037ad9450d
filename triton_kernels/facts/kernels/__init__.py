"""A row for each GPU kernel: what it is compiled for, its arguments, its tile, and what ships.

The build, the JIT, the tuner and the C++ structs all follow from these rows.
"""

from . import elementwise, generation, products, weights
from .row import KERNELS

__all__ = ["KERNELS", "elementwise", "generation", "products", "weights"]
