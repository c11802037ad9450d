"""A loop as the instructions that csrc/cpu/fused.cpp interprets."""

from __future__ import annotations

import functools
from collections.abc import Callable

from fusedops._runtime.native import library
from fusedops._triton_kernels.facts.codes import Opcode

from ._codes import code_of, counted
from ._scheduling import Access, Loop
from ._steps import Scalar, Step

_PER_THREAD, _PER_TILE, _PER_REPEAT = range(3)
_TILE_ELEMENTS = 1024  # a few registers of this size fit the first-level cache
_LONG_ROW = 96  # from here on, a row per tile beats gathering several
_REPEATS = 16


def _extents(loop: Loop) -> list[int]:
    """Whole inner axes, then part of one."""
    extents, room = [], _TILE_ELEMENTS
    for size in loop.sizes:
        extents.append(min(size, room))
        room = room // size if size < room and _TILE_ELEMENTS * size < _LONG_ROW * room else 1
    return extents


def _phases(loop: Loop, repeated: int) -> list[int]:
    phases: list[int] = []
    for step in loop.steps:
        if step.kind in ("load", "store"):
            varies = any(loop.accesses[step.detail].strides[repeated : repeated + 1])
            phases.append(_PER_REPEAT if varies else _PER_TILE)
        else:
            phases.append(max((phases[operand] for operand in step.operands), default=_PER_THREAD))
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
    loop: Loop, place_of: Callable[[Access], list[int]], slot_of: Callable[[Scalar], int]
) -> list[int]:
    extents = _extents(loop)
    repeated = _repeated_axis(loop, extents)
    if repeated < len(extents):
        extents[repeated] = min(_REPEATS, loop.sizes[repeated])
    steps, phases = loop.steps, _phases(loop, repeated)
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
        if step.kind in ("scalar", "number", "divide_by"):
            opcode, detail = (
                Opcode.FLOOR_DIVIDE if step.operands else Opcode.FILL,
                slot_of(step.detail),
            )
        elif step.kind in ("load", "store"):
            opcode, detail = Opcode.STORE if step.operands else Opcode.LOAD, step.detail
        elif step.kind == "convert":
            opcode, detail, dtype = Opcode.CONVERT, code_of(dtype), step.dtype
        else:
            opcode, detail = Opcode.APPLY, _operation_number(step.kind)
        sources = [*(registers[operand] for operand in step.operands), 0, 0, 0][:3]
        return [
            opcode,
            registers[number],
            *sources,
            code_of(dtype),
            detail,
            stored_to.get(number, -1),
        ]

    words = [len(extents), *loop.sizes, *extents, repeated]
    words += counted([*place_of(own), code_of(own.dtype), *own.strides] for own in loop.accesses)
    words.append(max(registers.values()) + 1)
    for phase in (_PER_THREAD, _PER_TILE, _PER_REPEAT):
        words += counted(instruction(number) for number in order if phases[number] == phase)
    return words
