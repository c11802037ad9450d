"""The stages behind `fusedops.fuse`: `trace`, `schedule` and `codegen`. Each result is printable.

The names in `__all__` are public. The submodules, and the printed text, may change.
"""

from .errors import FuseError
from .function import trace
from .graph import Graph, Node
from .kernel import Kernel, codegen
from .scheduling import Schedule, Tile, schedule

__all__ = [
    "FuseError",
    "Graph",
    "Kernel",
    "Node",
    "Schedule",
    "Tile",
    "codegen",
    "schedule",
    "trace",
]
