"""Views and `cat`, resolved into index arithmetic.

An output is cut into boxes until, within each, every `cat` reads one operand and every position is
linear in the box's axes. A box is then a plain elementwise problem.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from .._errors import FuseError
from .._graph.nodes import Graph, Node, Pick
from .._graph.operations import OPERATIONS

MOST_PIECES = 64
MOST_VALUES = 4096


class Position(NamedTuple):
    """`offset`, plus a step along each axis of a box."""

    offset: int
    steps: tuple[int, ...]

    def plus(self, other: Position, times: int) -> Position:
        steps = (mine + times * step for mine, step in zip(self.steps, other.steps, strict=True))
        return Position(self.offset + times * other.offset, tuple(steps))

    def reach(self, sizes: tuple[int, ...]) -> int:
        return sum(step * (size - 1) for step, size in zip(self.steps, sizes, strict=True))


Place = tuple[Position, ...]  # a position per dimension of a node
Use = tuple[Node, Place]


class Piece(NamedTuple):
    """A box of an output. Steps along axes of size 1 are zero, so that equal uses compare equal."""

    output: int  # its number among `targets_of`
    sizes: tuple[int, ...]
    place: Place

    def padded(self, rank: int) -> Piece:
        missing = rank - len(self.sizes)
        place = tuple(Position(offset, (0,) * missing + steps) for offset, steps in self.place)
        return Piece(self.output, (1,) * missing + self.sizes, place)

    def replace_axis(self, axis: int, first: int, sizes: tuple[int, ...]) -> Piece:
        """From position `first` on, with one axis or an outer and an inner one in its place."""
        factors = (*sizes[1:], 1)
        place = []
        for offset, steps in self.place:
            factor_steps = (
                steps[axis] * f * (size > 1) for f, size in zip(factors, sizes, strict=True)
            )
            place.append(
                Position(
                    offset + first * steps[axis], (*steps[:axis], *factor_steps, *steps[axis + 1 :])
                )
            )
        return Piece(
            self.output, (*self.sizes[:axis], *sizes, *self.sizes[axis + 1 :]), tuple(place)
        )


class _Refine(Exception):
    def __init__(self, *pieces: Piece) -> None:
        self.pieces = pieces


def _cut(piece: Piece, position: Position, boundary: int) -> _Refine:
    """In two, near where `position` reaches `boundary`."""
    step = max(position.steps)
    axis = position.steps.index(step)
    size = piece.sizes[axis]
    at = min(-((position.offset - boundary) // step), size - 1)
    return _Refine(piece.replace_axis(axis, 0, (at,)), piece.replace_axis(axis, at, (size - at,)))


def _in_blocks(piece: Piece, position: Position, block: int) -> Position:
    """`position // block`, which is linear once each axis moves by whole blocks or within one."""
    offset, steps = position
    within = Position(offset % block, tuple(step if step % block else 0 for step in steps))
    if within.offset + within.reach(piece.sizes) < block:
        return Position(
            offset // block, tuple(0 if step % block else step // block for step in steps)
        )
    step = max(within.steps)
    axis = within.steps.index(step)
    size, run = piece.sizes[axis], block // step
    if block % step or within.offset >= step or size <= run:
        raise _cut(piece, within, block)
    if size % run:
        raise _cut(piece, within, size // run * block)
    raise _Refine(piece.replace_axis(axis, 0, (size // run, run)))


def _picked(piece: Piece, place: Place, pick: Pick) -> Position:
    if pick.axis is None:
        return Position(pick.start, (0,) * len(piece.sizes))
    position = place[pick.axis]
    offset, steps = position if pick.block == 1 else _in_blocks(piece, position, pick.block)
    return Position(pick.start + pick.step * offset, tuple(pick.step * step for step in steps))


def _joined(piece: Piece, node: Node, place: Place) -> Use:
    axis, first = node._detail, 0
    position = place[axis]
    for part in node.operands:
        end = first + part.sizes[axis]
        if position.offset < end:
            break
        first = end
    if position.offset + position.reach(piece.sizes) >= end:
        raise _cut(piece, position, end)
    return part, (
        *place[:axis],
        position._replace(offset=position.offset - first),
        *place[axis + 1 :],
    )


def _matching_axes(old: tuple[int, ...], new: tuple[int, ...]) -> Iterator[list[list[int]]]:
    """The shortest runs of axes on both sides that have equal products."""
    left = [[axis for axis, size in enumerate(sizes) if size > 1] for sizes in (old, new)]
    while left[0]:
        runs: list[list[int]] = [[], []]
        products = [1, 1]
        while not runs[0] or products[0] != products[1]:
            side = products.index(min(products))
            runs[side].append(left[side].pop(0))
            products[side] *= (old, new)[side][runs[side][-1]]
        yield runs


def _is_one_run(node: Node, axes: list[int]) -> bool:
    """Whether a position on the last of these axes may run on through the others."""
    waiting, seen = [node], {node}
    while waiting:
        current = waiting.pop()
        if current.kind == "input":
            if any(
                current.strides[a] != current.strides[b] * current.sizes[b]
                for a, b in itertools.pairwise(axes)
            ):
                return False
        elif current.kind != "cast" and current.kind not in OPERATIONS:
            return False
        fresh = {operand for operand in current.operands if operand.sizes} - seen
        waiting, seen = [*waiting, *fresh], seen | fresh
    return True


def _reshaped(piece: Piece, node: Node, place: Place) -> Use:
    (source,), zero = node.operands, Position(0, (0,) * len(piece.sizes))
    found = [zero] * len(source.sizes)
    for old, new in _matching_axes(source.sizes, node.sizes):
        flat = zero
        for axis in new:
            flat = place[axis].plus(flat, node.sizes[axis])
        for at, axis in enumerate(() if _is_one_run(source, old) else old[:-1]):
            inner = math.prod(source.sizes[axis] for axis in old[at + 1 :])
            found[axis] = _in_blocks(piece, flat, inner)
            flat = flat.plus(found[axis], -inner)
        found[old[-1]] = flat
    return source, tuple(found)


def _operand_uses(piece: Piece, node: Node, place: Place) -> list[Use]:
    if node.kind in ("broadcast", "view"):
        return [(node.operands[0], tuple(_picked(piece, place, pick) for pick in node._detail))]
    if node.kind in ("cat", "reshape"):
        return [(_joined if node.kind == "cat" else _reshaped)(piece, node, place)]
    if node.kind == "reduce":  # a loop of its own has stored it
        return []
    return [(operand, place if operand.sizes else ()) for operand in node.operands]


def targets_of(graph: Graph) -> list[Node]:
    """What loops write: the outputs, and then the reductions that those need, in order."""
    needed = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.operands)
    return [
        *graph.outputs,
        *(node for node in graph.nodes if node in needed and node.kind == "reduce"),
    ]


def roots_of(graph: Graph) -> list[Node]:
    """What the loop of each target computes."""
    return [
        *graph.outputs,
        *(target.operands[0] for target in targets_of(graph)[len(graph.outputs) :]),
    ]


def uses_of(graph: Graph, piece: Piece) -> list[tuple[Use, list[Use]]]:
    """Each node at each place where the piece needs it, with its operands. Operands come first."""
    root = roots_of(graph)[piece.output]
    wanted: dict[Node, dict[Place, None]] = defaultdict(dict, {root: {piece.place: None}})
    uses = []
    for node in reversed(graph.nodes[: root.number + 1]):
        for place in wanted.get(node, ()):
            operands = _operand_uses(piece, node, place)
            uses.append(((node, place), operands))
            for operand, where in operands:
                wanted[operand][where] = None
        if len(uses) > MOST_VALUES:
            raise FuseError(
                f"with its views resolved, the graph has more than {MOST_VALUES} values"
            )
    return uses[::-1]


def cut_outputs(graph: Graph) -> list[Piece]:
    pending = []
    for output, node in enumerate(roots_of(graph)):
        axes = range(len(node.sizes))
        steps = [tuple(int(axis == dim and node.sizes[dim] > 1) for axis in axes) for dim in axes]
        if 0 not in node.sizes:
            pending.append(
                Piece(output, node.sizes, tuple(Position(0, axis_steps) for axis_steps in steps))
            )
    pieces: list[Piece] = []
    while pending:
        if len(pieces) + len(pending) > MOST_PIECES:
            raise FuseError(
                f"cat, reshape and ragged blocks cut the results in more than {MOST_PIECES} pieces"
            )
        piece = pending.pop(0)
        try:
            uses_of(graph, piece)
        except _Refine as refined:
            pending[:0] = refined.pieces
        else:
            pieces.append(piece)
    return pieces
