"""Which rows a GPU program takes, so that it reads only reductions that it has stored itself."""

from __future__ import annotations

import itertools
import math
import operator
from typing import NamedTuple

from .._graph.nodes import Node
from .loops import Loop, Schedule
from .pieces import targets_of


class Rows(NamedTuple):
    """Loops whose outermost axes count the same rows, in the same order."""

    count: int  # type: ignore[assignment]
    loops: list[Loop]


def split_axis(loop: Loop, axis: int, inner: int) -> Loop:
    def with_two(values: tuple[int, ...], first: int, second: int) -> tuple[int, ...]:
        return (*values[:axis], first, second, *values[axis + 1 :])

    accesses = [
        access._replace(
            strides=with_two(access.strides, access.strides[axis], access.strides[axis] * inner)
        )
        for access in loop.accesses
    ]
    return loop._replace(
        sizes=with_two(loop.sizes, inner, loop.sizes[axis] // inner), accesses=accesses
    )


def _by_rows(loop: Loop, rows: int, per_row: dict[int, int]) -> Loop | None:
    """With the rows' axes last. `per_row` has the elements of each reduction in one row."""
    if rows == 1:
        return loop
    shared = [
        at
        for at, access in enumerate(loop.accesses)
        if access.is_output and access.tensor in per_row
    ]
    for at, axis in itertools.product(shared, reversed(range(len(loop.sizes)))):
        stride, width = loop.accesses[at].strides[axis], per_row[loop.accesses[at].tensor]
        if 0 < stride < width < stride * loop.sizes[axis]:
            if width % stride or loop.sizes[axis] % (width // stride):
                return None
            return _by_rows(split_axis(loop, axis, width // stride), rows, per_row)

    steps = set()  # in rows, along each axis
    for access in map(loop.accesses.__getitem__, shared):
        width = per_row[access.tensor]
        within = (
            stride % width * (size - 1)
            for stride, size in zip(access.strides, loop.sizes, strict=True)
        )
        if access.offset + sum(within) >= width:
            return None
        steps.add(tuple(stride // width for stride in access.strides))
    if len(steps) > 1:
        return None
    row_steps = steps.pop()
    order = sorted(range(len(row_steps)), key=row_steps.__getitem__)
    outer = [axis for axis in order if row_steps[axis]]
    dense = itertools.accumulate((loop.sizes[axis] for axis in outer), operator.mul, initial=1)
    if [*(row_steps[axis] for axis in outer), rows] != [*dense]:
        return None
    accesses = [
        each._replace(strides=tuple(each.strides[axis] for axis in order)) for each in loop.accesses
    ]
    return loop._replace(sizes=tuple(loop.sizes[axis] for axis in order), accesses=accesses)


def _most_rows(loops: list[Loop], reductions: dict[int, Node]) -> Rows:
    """The most rows into which all loops can be cut, so that none reads another's reduction."""
    counts = {tensor: math.prod(node.sizes) for tensor, node in reductions.items()}
    sizes = reductions[min(reductions)].sizes
    for rows in reversed([*itertools.accumulate(sizes, operator.mul, initial=1)]):
        if all(count % rows == 0 for count in counts.values()):
            per_row = {tensor: count // rows for tensor, count in counts.items()}
            found = [reordered for loop in loops if (reordered := _by_rows(loop, rows, per_row))]
            if len(found) == len(loops):
                break
    return Rows(rows, found)


def group_by_rows(schedule: Schedule) -> tuple[list[Loop], list[Rows]]:
    """The loops that meet no reduction, and the groups of those that do."""
    targets, outputs = targets_of(schedule.graph), len(schedule.graph.outputs)
    met = [
        {access.tensor for access in loop.accesses if access.is_output and access.tensor >= outputs}
        for loop in schedule._loops
    ]
    families: list[set[int]] = []
    for reductions in filter(None, met):
        families = [
            *(other for other in families if not other & reductions),
            reductions.union(*(other for other in families if other & reductions)),
        ]
    pairs = list(zip(schedule._loops, met, strict=True))
    groups = [
        _most_rows(
            [loop for loop, reductions in pairs if reductions & family],
            {at: targets[at] for at in family},
        )
        for family in families
    ]
    return [loop for loop, reductions in pairs if not reductions], groups
