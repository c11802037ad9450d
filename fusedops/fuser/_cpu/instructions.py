"""A loop as the instructions that csrc/cpu/fused.cpp interprets."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable

import torch

from fusedops._runtime.native import library
from fusedops._triton_kernels.facts.codes import FUSED_TILE_ELEMENTS, Opcode

from .._scheduling.loops import Access, Loop
from .._scheduling.steps import Scalar, Step, live_steps
from .codes import code_of, counted

_PER_THREAD, _PER_TILE, _PER_REPEAT = range(3)
_LONG_ROW = 96  # from here on, a row per tile beats gathering several
_REPEATS = 16
_LONG_RUN = 16
_ROUNDS = "rounds"  # the detail of a step that `_in_16_bits` made


def _extents(loop: Loop) -> list[int]:
    """Whole inner axes, then part of one."""
    reads_own_reduction = any(step.kind == "reduce" for step in loop.steps[:-1])
    extents, room = [], max(FUSED_TILE_ELEMENTS, loop.sizes[0] if reads_own_reduction else 0)
    runs_on = all(
        access.strides[0] == 0 or access.strides[1:2] == (access.strides[0] * loop.sizes[0],)
        for access in loop.accesses
    )
    for axis, size in enumerate(loop.sizes):
        extents.append(min(size, room))
        takes_more = (axis == 0 and runs_on) or FUSED_TILE_ELEMENTS * size < _LONG_ROW * room
        room = room // size if size < room and takes_more else 1
    return extents


def _in_16_bits(steps: list[Step]) -> list[Step]:
    """Widening, one step of arithmetic or a SiLU, and rounding become one pass over a tile."""
    readers = Counter(operand for step in steps for operand in step.operands)

    def narrow_form(number: int, dtype: torch.dtype) -> int:
        step = steps[number]
        is_widened = step.kind == "convert" and steps[step.operands[0]].dtype == dtype
        return step.operands[0] if is_widened else number

    def is_silu(step: Step) -> bool:
        if step.kind != "over_one_plus_exp":
            return False
        x, exponent = step.operands[0], steps[step.operands[1]]
        if exponent.kind != "mul" or exponent.operands[0] != x:
            return False
        factor = steps[exponent.operands[1]]
        return factor.kind == "number" and factor.detail.constant == -1

    def joined(step: Step) -> Step:
        if step.kind != "convert" or step.dtype not in (torch.float16, torch.bfloat16):
            return step
        inner = steps[step.operands[0]]
        if inner.dtype != torch.float32 or readers[step.operands[0]] > 1:
            return step
        operands = tuple(narrow_form(operand, step.dtype) for operand in inner.operands)
        if is_silu(inner) and operands[0] != inner.operands[0]:
            return Step("silu_16", step.dtype, operands[:1], _ROUNDS)
        if inner.kind not in ("add", "sub", "mul"):
            return step
        widths = "_".join(str(8 * steps[operand].dtype.itemsize) for operand in operands)
        return Step(f"{inner.kind}_{widths}", step.dtype, operands, _ROUNDS)

    return live_steps([*map(joined, steps)])


def _by_runs(loop: Loop) -> tuple[list[Step], set[int]]:
    """The steps, and those that are the same along a run, the tile's first axis.

    These work on one element per run, as for a row's norm. A step "spread" repeats the result.
    """
    steps: list[Step] = []
    numbers: list[int] = []
    short, fixed, spread = set[int](), set[int](), dict[int, int]()
    for step in loop.steps:
        operands = {numbers[operand] for operand in step.operands}
        if step.kind == "load":
            is_short = loop.sizes[0] >= _LONG_RUN and loop.accesses[step.access].strides[0] == 0
        else:
            is_short = step.access is None and bool(operands & short) and operands <= short | fixed
        for short_operand in () if is_short else sorted(operands & short - spread.keys()):
            spread[short_operand] = len(steps)
            steps.append(Step("spread", steps[short_operand].dtype, (short_operand,)))
        renumbered = (
            numbers[operand] if is_short else spread.get(numbers[operand], numbers[operand])
            for operand in step.operands
        )
        numbers.append(len(steps))
        steps.append(step._replace(operands=tuple(renumbered)))
        if is_short or (step.access is None and operands <= fixed):
            (short if is_short else fixed).add(numbers[-1])
    return steps, short


def _phases(loop: Loop, repeated: int) -> list[int]:
    phases: list[int] = []
    reduced = loop.reduced_accesses
    for step in loop.steps:
        phase = _PER_THREAD
        if step.access is not None:
            varies = any(loop.accesses[step.access].strides[repeated : repeated + 1])
            phase = _PER_REPEAT if varies or step.access in reduced else _PER_TILE
        phases.append(max([phase, *(phases[operand] for operand in step.operands)]))
    return phases


def _repeated_axis(loop: Loop, extents: list[int]) -> int:
    """The axis outside the tile along which most steps stay the same, or else the rank."""
    rank = len(extents)
    outside = [axis for axis in range(1, rank) if extents[axis] == 1]
    saved = {axis: _phases(loop, axis).count(_PER_TILE) for axis in outside}
    return max((axis for axis in outside if saved[axis] > 1), key=saved.__getitem__, default=rank)


def _allocate(steps: list[Step], phases: list[int], order: list[int]) -> dict[int, int]:
    """A register per value. One that a later phase reads is never given up."""
    last_reader = {operand: number for number in order for operand in steps[number].operands}
    registers: dict[int, int] = {}
    free = sorted(order, reverse=True)
    for number in order:
        registers[number] = free.pop()
        for operand in {*steps[number].operands, number}:
            if last_reader.get(operand, operand) == number and phases[operand] == phases[number]:
                free.append(registers[operand])
    return registers


@functools.cache
def _operation_number(name: str) -> int:
    number = library.fusedops_find_operation(name.encode())
    assert number >= 0, f"csrc/cpu/simd/operations.h has no {name}"
    return number


def encode_loop(
    loop: Loop, place_of: Callable[[Access], list[int]], scalar_number: Callable[[Scalar], int]
) -> list[int]:
    steps, short = _by_runs(loop._replace(steps=_in_16_bits(loop.steps)))
    loop = loop._replace(steps=steps)
    extents = _extents(loop)
    repeated = _repeated_axis(loop, extents)
    if repeated < len(extents):
        extents[repeated] = min(_REPEATS, loop.sizes[repeated])
    phases = _phases(loop, repeated)
    order = sorted(range(len(steps)), key=phases.__getitem__)
    registers = _allocate(steps, phases, order)
    stored_to = {
        step.operands[0]: step.detail
        for step, phase in zip(steps, phases, strict=True)
        if step.kind == "store" and phase == phases[step.operands[0]]
    }

    def instruction(number: int) -> list[int]:
        step = steps[number]
        dtype = steps[step.operands[0]].dtype if step.operands else step.dtype
        sources = [*(registers[operand] for operand in step.operands), 0, 0, 0][:3]
        if step.kind in ("scalar", "number", "divide_by"):
            opcode, detail = (
                Opcode.FLOOR_DIVIDE if step.operands else Opcode.FILL,
                scalar_number(step.detail),
            )
        elif step.kind in ("load", "store"):
            opcode, detail = Opcode.STORE if step.operands else Opcode.LOAD, step.detail
        elif step.kind == "convert":
            opcode, detail, dtype = Opcode.CONVERT, code_of(dtype), step.dtype
        elif step.kind == "spread":
            opcode, detail = Opcode.SPREAD, 0
        elif step.kind == "reduce":
            opcode, detail = Opcode.REDUCE, step.access
            sources[1:] = _operation_number(step.detail[1]), int(loop.accumulates)
        else:
            opcode, detail = Opcode.APPLY, _operation_number(step.kind)
            dtype = step.dtype if step.detail is _ROUNDS else dtype
        return [
            opcode,
            registers[number],
            *sources,
            code_of(dtype),
            detail,
            stored_to.get(number, -1),
            number in short,
        ]

    words = [len(extents), *loop.sizes, *extents, repeated, loop.reduced_axes]
    words += counted(
        [*place_of(access), code_of(access.dtype), *access.strides] for access in loop.accesses
    )
    words.append(max(registers.values()) + 1)
    for phase in (_PER_THREAD, _PER_TILE, _PER_REPEAT):
        words += counted(instruction(number) for number in order if phases[number] == phase)
    return words
