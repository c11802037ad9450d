"""Triton source for a schedule.

With reductions, a program takes a few whole rows through one loop after another. Each reduction is
stored, and the later loops read it and the rows again from the cache. So a row may have any length.
"""

from __future__ import annotations

import math

from fusedops._core.dtypes import name_of

from ._errors import FuseError
from ._rows import Rows, group_by_rows
from ._scheduling import Schedule, Tile
from ._triton_loops import GpuProgram, LoopWriter

_MOST_PARAMETER_BYTES = 4000  # CUDA's limit is 4096, and Triton adds two pointers

_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fusedops._triton_kernels.elementwise.arithmetic import (
    floor_divide, floor_divide_by, remainder, shift_left, shift_right, square_root, true_divide,
)
from fusedops._triton_kernels.elementwise.reducing import identity, join, join_rows
from fusedops._triton_kernels.conversions import decode, encode
from fusedops._triton_kernels.indexing import interleave, look_up, split_axis, vector_pointers


@triton.jit
"""


class _StageWriter(LoopWriter):
    """A loop over the rows from `first_row` to `end_row`."""

    def write_stage(self, rows: int) -> list[str]:
        loop, lanes, self.level = self.loop, self.lanes, 2
        reduces = loop.steps[-1].kind == "reduce"
        length = math.prod(loop.sizes[: loop.reduced_axes]) if reduces else loop.count // rows
        dense = [
            own for own, kind in zip(loop.accesses, self.patterns, strict=True) if kind == "dense"
        ]
        is_whole = self.has_whole_vectors and not any(
            own % lanes for own in (length, *(each.offset for each in dense))
        )
        bodies = {"vectors": lanes, "elements": 1} if is_whole and lanes > 1 else {"elements": 1}
        for at in self.contiguous if len(bodies) > 1 else ():
            self.program.alignments[self.pointer(at)] = lanes * loop.accesses[at].dtype.itemsize
            self.program.needs_aligned.append(self.pointer(at))

        chosen = self.parameter("lanes", "i32", max(bodies.values()), 1)
        per_row = self.index("per_row", loop.count // rows // (length if reduces else 1))
        for body, own in bodies.items():
            with self.block(f"if {chosen} == {own}:"):
                wide = ".to(tl.int64)" if self.index_bits == 64 else ""
                self.line(f"start, end = first_row{wide} * {per_row}, end_row{wide} * {per_row}")
                with self.block("while start < end:"):
                    self._write_reduction(body, own, length) if reduces else self._write_part(
                        body, own
                    )
        self.line("tl.debug_barrier()")
        return self.lines

    @property
    def _vectors(self) -> int:
        return 32 * self.tile.warps * self.tile.depth

    def _write_part(self, body: str, lanes: int) -> None:
        self.line(f"wanted = start + tl.arange(0, {self._vectors}) * {lanes}")
        self.write_tile(body, lanes, "end")
        self.line(f"start += {self._vectors * lanes}")

    def _write_reduction(self, body: str, lanes: int, length: int) -> None:
        """From `start` on, it takes as many results as have room in a tile."""
        step, vectors = self.loop.steps[-1], self._vectors
        span = min(
            vectors, 1 << (-(-length // lanes) - 1).bit_length()
        )  # the vectors of one result
        size, kind = self.index("length", length), f'"{step.detail[1]}"'
        shape, results = f"({vectors}, {lanes})" if lanes > 1 else f"({vectors},)", vectors // span
        self.line(f"base = tl.minimum(start + tl.arange(0, {vectors}) // {span}, end - 1) * {size}")
        self.line(f"total, done = identity({shape}, tl.{name_of(step.dtype)}, {kind}), start * 0")
        with self.block(f"while done < {size}:"):
            self.line(f"wanted = done + tl.arange(0, {vectors}) % {span} * {lanes}")
            self.write_tile(body, lanes, size, "base + ")
            self.line(f"total = tl.where(inside, join(total, t{step.operands[0]}, {kind}), total)")
            self.line(f"done += {span * lanes}")
        self.line(
            f"result, wanted = join_rows(total, {results}, {kind}), start + tl.arange(0, {results})"
        )
        self.line(f"index = tl.minimum(wanted, end - 1) * {size}")
        self.write_positions("elements", 1)
        self.line(f"target = {self.address(step.access, 'elements', 1)} + wanted * 0")
        if self.loop.accumulates:
            self.line(f"result = join(tl.load(target), result, {kind})")
        self.line("tl.store(target, result, mask=wanted < end)")
        self.line(f"start += {results}")


def _write_rows(program: GpuProgram, rows: Rows, first: int, tile: Tile) -> list[str]:
    writers = [_StageWriter(program, loop, first + at, tile) for at, loop in enumerate(rows.loops)]
    leader, longest = writers[0], max(loop.count for loop in rows.loops) // rows.count
    share = max(1, 32 * tile.warps * tile.depth * leader.lanes // longest)
    programs = -(-rows.count // share)
    program.programs += programs
    program.unaligned_programs += programs
    count, kind = (
        leader.parameter("row_programs", "i32", programs),
        "i32" if rows.count < 2**30 else "i64",
    )
    each, total = leader.parameter("share", kind, share), leader.parameter("rows", kind, rows.count)
    return [
        f"    if (program >= 0) & (program < {count}):",
        f"        first_row = program * {each}",
        f"        end_row = tl.minimum(first_row + {each}, {total})",
        *[line for writer in writers for line in writer.write_stage(rows.count)][:-1],
        f"    program -= {count}",
    ]


def write_triton(schedule: Schedule) -> GpuProgram:
    program, lines = GpuProgram(), ["    program = tl.program_id(0)"]
    plain, groups = group_by_rows(schedule)
    for number, loop in enumerate(plain):
        lines += LoopWriter(program, loop, number, schedule.tile).write()
    number = len(plain)
    for rows in groups:
        lines += _write_rows(program, rows, number, schedule.tile)
        number += len(rows.loops)
    if 8 * len(program.parameters) > _MOST_PARAMETER_BYTES:
        raise FuseError(f"the kernel would have more than {_MOST_PARAMETER_BYTES // 8} parameters")
    names = "".join(f"    {name},\n" for name in program.parameters)
    body = "\n".join(lines[:-1] or lines)
    program.source = f"{_HEADER}def fused(\n{names}    ARCH: tl.constexpr,\n):\n{body}\n"
    return program
