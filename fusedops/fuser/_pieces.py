"""Views and `cat`, resolved into index arithmetic.

An output is cut into boxes until, within each, every `cat` reads one operand and every position is
linear in the box's axes. A box is then a plain elementwise problem.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from ._errors import FuseError
from ._graph import Graph, Node, Pick

MOST_PIECES = 64
MOST_VALUES = 4096


class Position(NamedTuple):
    """`offset`, plus a step along each axis of a box."""

    offset: int
    steps: tuple[int, ...]

    def reach(self, sizes: tuple[int, ...]) -> int:
        return sum(step * (size - 1) for step, size in zip(self.steps, sizes, strict=True))


Place = tuple[Position, ...]  # a position per dimension of a node
Use = tuple[Node, Place]


class Piece(NamedTuple):
    """A box of an output. Steps along axes of size 1 are zero, so that equal uses compare equal."""

    output: int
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
            own = (steps[axis] * f * (size > 1) for f, size in zip(factors, sizes, strict=True))
            place.append(
                Position(offset + first * steps[axis], (*steps[:axis], *own, *steps[axis + 1 :]))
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


def _operand_uses(piece: Piece, node: Node, place: Place) -> list[Use]:
    if node.kind in ("broadcast", "view"):
        return [(node.operands[0], tuple(_picked(piece, place, pick) for pick in node._detail))]
    if node.kind == "cat":
        return [_joined(piece, node, place)]
    return [(operand, place if operand.sizes else ()) for operand in node.operands]


def uses_of(graph: Graph, piece: Piece) -> list[tuple[Use, list[Use]]]:
    """Each node at each place where the piece needs it, with its operands. Operands come first."""
    root = graph.outputs[piece.output]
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
    for output, node in enumerate(graph.outputs):
        axes = range(len(node.sizes))
        steps = [tuple(int(axis == dim and node.sizes[dim] > 1) for axis in axes) for dim in axes]
        if 0 not in node.sizes:
            pending.append(Piece(output, node.sizes, tuple(Position(0, own) for own in steps)))
    pieces: list[Piece] = []
    while pending:
        if len(pieces) + len(pending) > MOST_PIECES:
            raise FuseError(
                f"cat and ragged blocks cut the results into more than {MOST_PIECES} pieces"
            )
        piece = pending.pop(0)
        try:
            uses_of(graph, piece)
        except _Refine as refined:
            pending[:0] = refined.pieces
        else:
            pieces.append(piece)
    return pieces
