"""The stages behind `fusedops.fuse`: `trace`, `schedule` and `codegen`. Each result is printable.

The names in `__all__` are public. The submodules, and the printed text, may change.
"""

from ._errors import FuseError
from ._function import trace
from ._graph.nodes import Graph, Node
from ._running.kernel import Kernel, codegen
from ._scheduling.loops import Schedule, Tile, schedule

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
