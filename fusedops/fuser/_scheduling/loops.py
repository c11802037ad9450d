"""Stage two: which loops run, over which axes, in which tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusedops._core.dtypes import name_of

from .._errors import FuseError
from .._graph.nodes import Graph, Node, common_device, dense_strides, is_number
from .pieces import Piece, Place, Use, cut_outputs, targets_of, uses_of
from .steps import Step, StepBuilder, numbered_accesses

MOST_STEPS = 2048


class Tile(NamedTuple):
    """The share of one GPU program: `32 * warps` threads, each with `depth` vectors in flight."""

    warps: int
    depth: int


CANDIDATES = [Tile(warps, depth) for warps in (4, 8) for depth in (1, 2, 4, 8)]


class Access(NamedTuple):
    """Where a loop reads an argument or meets a target of `targets_of`, in elements."""

    is_output: bool
    tensor: int
    dtype: torch.dtype
    offset: int
    strides: tuple[int, ...]

    def __str__(self) -> str:
        name = f"{'output' if self.is_output else 'argument'} {self.tensor}"
        once = ", stored once" if self.is_output and 0 in self.strides else ""
        where = f"offset {self.offset}, strides {list(self.strides)}"
        return f"{name}, {name_of(self.dtype)}, {where}{once}"


class Loop(NamedTuple):
    """Axes are in memory order, innermost first. A store of stride 0 happens at position 0 only.

    A loop that ends in a step "reduce" joins its values along those axes instead.
    """

    sizes: tuple[int, ...]
    accesses: list[Access]
    steps: list[Step]
    accumulates: bool = False  # an earlier loop has reduced another part of the same rows

    @property
    def reduced_accesses(self) -> list[int]:
        return [step.access for step in self.steps if step.kind == "reduce"]

    @property
    def reduced_axes(self) -> int:
        reduced = self.reduced_accesses
        return self.accesses[reduced[0]].strides.count(0) if reduced else 0

    @property
    def reduced_length(self) -> int:
        return math.prod(self.sizes[: self.reduced_axes])

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.sizes)

    def __str__(self) -> str:
        return "\n  ".join(
            [
                f"loop over {list(self.sizes)}, innermost first",
                *(f"access {number}: {access}" for number, access in enumerate(self.accesses)),
                *(f"t{number} = {step}" for number, step in enumerate(self.steps)),
            ]
        )


@dataclass(frozen=True)
class Schedule:
    """A graph as simplified loops. Print it to see them.

    Attributes:
        tile: what a GPU kernel will use.
    """

    graph: Graph
    tile: Tile
    device: torch.device
    _loops: list[Loop]

    def __str__(self) -> str:
        return "\n".join([*map(str, self._loops), f"on {self.device}; {self.tile}"])


def output_strides(node: Node) -> tuple[int, ...]:
    return dense_strides(node.sizes, [node])


def is_read_on_host(node: Node, device: torch.device) -> bool:
    return is_number(node) or (node.kind == "input" and node.device != device)


def _locate(strides: tuple[int, ...], place: Place, rank: int) -> tuple[int, tuple[int, ...]]:
    pairs = list(zip(strides, place, strict=True))
    return (
        sum(stride * position.offset for stride, position in pairs),
        tuple(
            sum(stride * position.steps[axis] for stride, position in pairs) for axis in range(rank)
        ),
    )


def _store_of(graph: Graph, piece: Piece) -> Access:
    node = targets_of(graph)[piece.output]
    strides = output_strides(node) if piece.output < len(graph.outputs) else (*node.strides[:-1], 0)
    return Access(True, piece.output, node.dtype, *_locate(strides, piece.place, len(piece.sizes)))


def _memory_order(graph: Graph, piece: Piece) -> list[int]:
    strides = _store_of(graph, piece).strides
    axes = (axis for axis, size in enumerate(piece.sizes) if size > 1)
    return sorted(axes, key=lambda axis: (strides[axis], -axis))


def _group(graph: Graph, pieces: list[Piece]) -> list[list[Piece]]:
    """A piece joins the loop of a larger one that it broadcasts to, and so shares its loads."""
    groups: list[list[Piece]] = []
    for piece in sorted(pieces, key=lambda piece: -math.prod(piece.sizes)):
        for group in groups:
            leader = group[0]
            padded = piece.padded(len(leader.sizes))
            if (
                len(padded.sizes) == len(leader.sizes)
                and all(
                    size in (1, full) for size, full in zip(padded.sizes, leader.sizes, strict=True)
                )
                and _memory_order(graph, padded)[:1] == _memory_order(graph, leader)[:1]
            ):
                group.append(padded)
                break
        else:
            groups.append([piece])
    return groups


def _steps_of(graph: Graph, group: list[Piece], device: torch.device) -> list[Step]:
    """Loads and stores have their Access as detail."""
    builder = StepBuilder(graph.arguments)
    values: dict[Use, int] = {}
    targets, outputs = targets_of(graph), len(graph.outputs)
    for piece in group:
        for (node, place), uses in uses_of(graph, piece):
            operands = [values[use] for use in uses]
            if is_read_on_host(node, device):
                value = builder.from_host(node, node.dtype)
            elif node.kind == "input":
                where = _locate(node.strides, place, len(piece.sizes))
                access = Access(False, graph.arguments.index(node), node.dtype, *where)
                value = builder.add("load", node.dtype, (), access)
            elif node.kind == "reduce":
                where = _locate(node.strides, place, len(piece.sizes))
                access = Access(True, targets.index(node, outputs), node.dtype, *where)
                value = builder.add("load", node.dtype, (), access)
            elif node.kind in ("broadcast", "view", "reshape", "cat"):
                value = operands[0]
            elif node.kind == "cast":
                value = builder.cast(node, operands[0])
            else:
                value = builder.apply(node, operands)
            values[node, place] = value
        store, operation = _store_of(graph, piece), targets[piece.output]._detail
        if piece.output < outputs:
            builder.add("store", node.dtype, (value,), store)
        else:
            builder.add("reduce", node.dtype, (value,), (store, operation))
    return builder.finish()


def _merge_axes(graph: Graph, leader: Piece, steps: list[Step]) -> Loop:
    accesses, numbered = numbered_accesses(steps)
    axes: list[int] = []
    sizes: list[int] = []
    for axis in _memory_order(graph, leader):
        if axes and all(
            access.strides[axis] == access.strides[axes[-1]] * sizes[-1] for access in accesses
        ):
            sizes[-1] *= leader.sizes[axis]
        else:
            axes.append(axis)
            sizes.append(leader.sizes[axis])
    # A single element is a dense loop of one, and so shares the kernel of larger sizes.
    merged = [
        access._replace(strides=tuple(access.strides[axis] for axis in axes) or (1,))
        for access in accesses
    ]
    return Loop(tuple(sizes) or (1,), merged, numbered)


def _default_tile(loops: list[Loop]) -> Tile:
    """Enough bytes in flight to cover the memory's latency. Of sizes, only a reduction's counts."""
    if not loops or len(loops[0].steps) > 64:
        return Tile(4, 1)
    if loops[0].reduced_accesses:  # more threads have the registers for a longer row
        return Tile(4 if loops[0].reduced_length <= 4096 else 8, 4)
    return Tile(4, 4 if all(access.dtype.itemsize == 1 for access in loops[0].accesses) else 2)


def schedule(graph: Graph, tile: Tile | None = None) -> Schedule:
    """Simplify a graph where that is exact, and lay it out as loops over merged axes.

    Args:
        tile: the GPU tile to use in place of the default.
    """
    if not graph.outputs:
        raise FuseError("the graph has no output")
    if tile is not None and tile not in CANDIDATES:
        raise FuseError(f"tile is {tile}, but must have 4 or 8 warps and a depth of 1, 2, 4 or 8")
    device = common_device(graph.outputs)
    pieces, loops = cut_outputs(graph), []
    reducing = [[piece] for piece in pieces if piece.output >= len(graph.outputs)]
    reducing.sort(key=lambda group: (group[0].output, group[0].place[-1].offset))
    for group in reducing + _group(graph, [piece for piece in pieces if [piece] not in reducing]):
        loop = _merge_axes(graph, group[0], _steps_of(graph, group, device))
        loops.append(loop._replace(accumulates=group in reducing and group[0].place[-1].offset > 0))
        if sum(len(loop.steps) for loop in loops) > MOST_STEPS:
            raise FuseError(f"the kernel would have more than {MOST_STEPS} steps")
    return Schedule(graph, Tile(*map(int, tile or _default_tile(loops))), device, loops)
