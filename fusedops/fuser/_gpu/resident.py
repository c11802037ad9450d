"""Loops over the same rows as one loop, for a GPU program that holds whole rows in registers.

Nothing is then read or computed twice, and no reduction goes through memory.
"""

from __future__ import annotations

import itertools
import operator
from typing import NamedTuple

from .._scheduling.loops import Access, Loop
from .._scheduling.rows import split_axis
from .._scheduling.steps import StepBuilder, numbered_accesses


class Resident(NamedTuple):
    """A step "across_row" of the loop gives each element the reduction of its row."""

    length: int
    loop: Loop


def _ends_of_axes(loop: Loop) -> list[int]:
    return [*itertools.accumulate(loop.sizes, operator.mul)]


def _along_rows(loop: Loop, length: int) -> Loop:
    """A loop with one position for each row repeats it along the row."""
    outer = slice(None if loop.count > 1 else 0)
    accesses = [access._replace(strides=(0, *access.strides[outer])) for access in loop.accesses]
    return loop._replace(sizes=(length, *loop.sizes[outer]), accesses=accesses)


def _split_at(loop: Loop, ends: list[int]) -> Loop:
    for axis, (start, end) in enumerate(itertools.pairwise([1, *ends])):
        if loop.sizes[axis] > end // start:
            loop = split_axis(loop, axis, end // start)
    return loop


def _joined(loops: list[Loop], outputs: int) -> Loop | None:
    """None if a loop reads the reduction of another row."""
    builder, reductions = StepBuilder([]), dict[Access, int]()
    for loop in loops:
        values: list[int] = []
        for step in loop.steps:
            operands = tuple(values[operand] for operand in step.operands)
            access = None if step.access is None else loop.accesses[step.access]
            if access is None:
                values.append(builder.add(*step._replace(operands=operands)))
            elif step.kind == "reduce":
                reductions[access] = builder.add("across_row", step.dtype, operands, step.detail[1])
                values.append(reductions[access])
            elif not access.is_output or access.tensor < outputs:
                values.append(builder.add(step.kind, step.dtype, operands, access))
            elif access in reductions:
                values.append(reductions[access])
            else:
                return None
    return Loop(loops[0].sizes, *numbered_accesses(builder.finish()))


def _write_by_halves(loops: list[Loop]) -> bool:
    """Whether sums over whole rows serve loops that take both halves at once, as RoPE does."""
    sums = [loop for loop in loops if loop.reduced_accesses]
    return len(sums) < len(loops) and all(
        loop.steps[-1].detail[1] == "add" and loop.reduced_axes == 1 and loop.sizes[0] % 2 == 0
        if loop in sums
        else 2 * loop.count == loops[0].count
        for loop in loops
    )


def _sum_by_halves(loop: Loop) -> Loop:
    """With rows of half the length, in which each element has its partner added."""
    builder, half, terms = StepBuilder([]), loop.sizes[0] // 2, []
    *steps, total = loop.steps
    for start in (0, half):
        values: list[int] = []
        for step in steps:
            if step.access is not None:
                access = loop.accesses[step.access]
                step = step.with_access(
                    access._replace(offset=access.offset + start * access.strides[0])
                )
            values.append(
                builder.add(*step._replace(operands=tuple(values[at] for at in step.operands)))
            )
        terms.append(values[total.operands[0]])
    pair = builder.add("add", total.dtype, tuple(terms))
    builder.add(*total._replace(operands=(pair,)).with_access(loop.accesses[total.access]))
    return Loop((half, *loop.sizes[1:]), *numbered_accesses(builder.finish()), loop.accumulates)


def as_resident(loops: list[Loop], outputs: int) -> Resident | None:
    """None unless all reductions are over the same rows. The first loop is one of them."""
    if _write_by_halves(loops):
        loops = [_sum_by_halves(loop) if loop.reduced_accesses else loop for loop in loops]
    count = loops[0].count
    lengths = {loop.reduced_length for loop in loops if loop.reduced_accesses}
    length = max(lengths)
    if len(lengths) > 1 or length == 1 or any(loop.accumulates for loop in loops):
        return None
    loops = [
        loop if loop.count == count or loop.reduced_accesses else _along_rows(loop, length)
        for loop in loops
    ]
    ends = sorted({end for loop in loops for end in _ends_of_axes(loop)})
    if any(loop.count != count for loop in loops) or any(
        b % a for a, b in itertools.pairwise(ends)
    ):
        return None
    loop = _joined([_split_at(loop, ends) for loop in loops], outputs)
    return Resident(length, loop) if loop else None
