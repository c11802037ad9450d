"""On a CPU, a loop joins the reduction that it reads, and so shares its loads and its values."""

from __future__ import annotations

from .._scheduling.loops import Loop
from .._scheduling.rows import split_axis
from .._scheduling.steps import StepBuilder

LONGEST_ROW = 4096  # a tile then has a whole row, and must still fit the cache


def _with_sizes(loop: Loop, sizes: tuple[int, ...]) -> Loop:
    """Its axes are split to those, as far as they can be."""
    for axis, size in enumerate(sizes[:-1]):
        if axis < len(loop.sizes) and loop.sizes[axis] > size and loop.sizes[axis] % size == 0:
            loop = split_axis(loop, axis, size)
    return loop


def _can_follow(first: Loop, second: Loop) -> bool:
    """Whether each row of `second` reads reductions of `first`, and only those of that row."""
    reduced = {first.accesses[at] for at in first.reduced_accesses}
    tensors = {access.tensor for access in reduced}
    read = {access for access in second.accesses if access.is_output and access.tensor in tensors}
    return (
        first.sizes == second.sizes
        and first.sizes[0] <= LONGEST_ROW
        and all(loop.reduced_axes == 1 for loop in (first, second) if loop.reduced_accesses)
        and not (first.accumulates or second.accumulates)
        and set() < read <= reduced
    )


def _joined(first: Loop, second: Loop) -> Loop:
    accesses = [*dict.fromkeys(first.accesses + second.accesses)]
    builder = StepBuilder([])
    for loop in (first, second):
        numbers: list[int] = []
        for step in loop.steps:
            if step.access is not None:
                step = step.with_access(accesses.index(loop.accesses[step.access]))
            operands = tuple(numbers[operand] for operand in step.operands)
            numbers.append(builder.add(*step._replace(operands=operands)))
    return Loop(first.sizes, accesses, builder.finish())


def join_by_rows(loops: list[Loop]) -> list[Loop]:
    joined = loops[:1]
    for loop in loops[1:]:
        if _can_follow(before := _with_sizes(joined[-1], loop.sizes), loop):
            joined[-1] = _joined(before, loop)
        else:
            joined.append(loop)
    return joined
