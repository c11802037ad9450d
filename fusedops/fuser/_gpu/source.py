"""Triton source for a schedule.

With reductions, a program takes a few whole rows. It holds them in registers if it can. Otherwise
it takes them through one loop after another: each reduction is stored, and the later loops read it
and the rows again from the cache. So a row may have any length.
"""

from __future__ import annotations

from fusedops._core.dtypes import name_of

from .._errors import FuseError
from .._scheduling.loops import Schedule, Tile
from .._scheduling.rows import Rows, group_by_rows
from .._scheduling.steps import Step
from .loops import GpuProgram, LoopWriter
from .resident import Resident, as_resident

_MOST_PARAMETER_BYTES = 4000  # CUDA's limit is 4096, and Triton adds two pointers
_MOST_HELD = 64  # elements that a thread has registers for
_MOST_UNROLLED_STEPS = 4096  # more would take seconds to compile

_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fusedops._triton_kernels.elementwise.activations import normal_cdf, over_one_plus_exp
from fusedops._triton_kernels.elementwise.arithmetic import (
    floor_divide, floor_divide_by, quantizing_divide, remainder, shift_left, shift_right,
    square_root, true_divide,
)
from fusedops._triton_kernels.elementwise.reducing import across_rows, identity, join, join_rows
from fusedops._triton_kernels.conversions import decode, encode, round_to_bfloat16
from fusedops._triton_kernels.indexing import (
    interleave, load_pairs, look_up, split_axis, store_pairs, vector_pointers,
)
from fusedops._triton_kernels.ptx import await_inputs


@triton.jit
"""


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class _RowWriter(LoopWriter):
    def has_rows_of_vectors(self, length: int) -> bool:
        pairs = zip(self.loop.accesses, self.patterns, strict=True)
        starts = (length, *(access.offset for access, kind in pairs if kind == "dense"))
        is_whole = self.has_whole_vectors and not any(start % self.lanes for start in starts)
        return is_whole and self.lanes > 1

    def need_vectors(self) -> None:
        for at, width in self.widths.items():
            self.program.alignments[self.pointer(at)] = self.lanes * width
            self.program.needs_aligned.append(self.pointer(at))


class _ResidentWriter(_RowWriter):
    """One tile of `rows` rows, each padded to `span` vectors."""

    def __init__(self, program: GpuProgram, resident: Resident, number: int, tile: Tile) -> None:
        super().__init__(program, resident.loop, number, tile)
        self.length = resident.length
        self.span = _power_of_two(-(-self.length // self.lanes))
        self.vectors = max(self.span, 32 * tile.warps)  # more would only cost registers
        self.rows = self.vectors // self.span

    @property
    def fits(self) -> bool:
        held = self.vectors * self.lanes // (32 * self.tile.warps)
        is_small = held <= _MOST_HELD and held * len(self.loop.steps) <= _MOST_UNROLLED_STEPS
        return is_small and self.has_rows_of_vectors(self.length)

    def expression(self, number: int, step: Step) -> str:
        if step.kind != "across_row":
            return super().expression(number, step)
        tile = f"({self.vectors}, {self.lanes}), {self.rows}"
        return f'across_rows(t{step.operands[0]}, inside, {tile}, "{step.detail}")'

    def write(self) -> list[str]:
        self.need_vectors()
        rows = self.loop.count // self.length
        programs = -(-rows // self.rows)
        self.program.programs += programs
        count = self.parameter("resident_programs", "i32", programs, 0)
        length, end = self.index("length", self.length), self.index("rows", rows)
        vector, wide = f"tl.arange(0, {self.vectors})", ".to(tl.int64)" * (self.index_bits == 64)
        with self.block(f"if (program >= 0) & (program < {count}):"):
            self.line(f"row = program{wide} * {self.rows} + {vector} // {self.span}")
            self.line(
                f"wanted = tl.where(row < {end}, {vector} % {self.span} * {self.lanes}, {length})"
            )
            self.write_tile(
                "vectors", self.lanes, length, f"tl.minimum(row, {end} - 1) * {length} + "
            )
        self.line(f"program -= {count}")
        return self.lines


class _StageWriter(_RowWriter):
    """A loop over the rows from `first_row` to `end_row`."""

    def write_stage(self, rows: int, is_for_unaligned: bool) -> list[str]:
        loop, lanes, self.level = self.loop, self.lanes, 2
        reduces = loop.steps[-1].kind == "reduce"
        length = loop.reduced_length if reduces else loop.count // rows
        bodies = {"elements": 1}
        if self.has_rows_of_vectors(length) and not is_for_unaligned:
            bodies = {"vectors": lanes, **bodies}
            self.need_vectors()

        chosen = self.parameter("lanes", "i32", max(bodies.values()), 1)
        per_row = self.index("per_row", loop.count // rows // (length if reduces else 1))
        for body, number in bodies.items():
            with self.block(f"if {chosen} == {number}:"):
                wide = ".to(tl.int64)" if self.index_bits == 64 else ""
                self.line(f"start, end = first_row{wide} * {per_row}, end_row{wide} * {per_row}")
                with self.block("while start < end:"):
                    if reduces:
                        self._write_reduction(body, number, length)
                    else:
                        self._write_part(body, number)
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
        span = min(vectors, _power_of_two(-(-length // lanes)))  # the vectors of one result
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


def _write_stages(
    program: GpuProgram, rows: Rows, first: int, tile: Tile, is_for_unaligned: bool
) -> list[str]:
    writers = [_StageWriter(program, loop, first + at, tile) for at, loop in enumerate(rows.loops)]
    leader, longest = writers[0], max(loop.count for loop in rows.loops) // rows.count
    share = max(1, 32 * tile.warps * tile.depth * leader.lanes // longest)
    programs = -(-rows.count // share)
    aligned = 0 if is_for_unaligned else programs
    program.programs += aligned
    program.unaligned_programs += programs
    count = leader.parameter("row_programs", "i32", aligned, programs)
    kind = "i32" if rows.count < 2**30 else "i64"
    each, total = leader.parameter("share", kind, share), leader.parameter("rows", kind, rows.count)
    stages = [
        line for writer in writers for line in writer.write_stage(rows.count, is_for_unaligned)
    ]
    return [
        f"    if (program >= 0) & (program < {count}):",
        f"        first_row = program * {each}",
        f"        end_row = tl.minimum(first_row + {each}, {total})",
        *stages[:-1],  # the last needs no barrier
        f"    program -= {count}",
    ]


def write_triton(schedule: Schedule, lets_next_start: bool = False) -> GpuProgram:
    program, lines = GpuProgram(), ["    program = tl.program_id(0)"]
    lines += ["    await_inputs()"] * lets_next_start
    plain, groups = group_by_rows(schedule)
    for number, loop in enumerate(plain):
        lines += LoopWriter(program, loop, number, schedule.tile).write()
    number = len(plain)
    for rows in groups:
        resident = as_resident(rows.loops, len(schedule.graph.outputs))
        writer = resident and _ResidentWriter(program, resident, number, schedule.tile)
        held = writer.write() if writer and writer.fits else []
        lines += held + _write_stages(program, rows, number + 1, schedule.tile, bool(held))
        number += 1 + len(rows.loops)
    if 8 * len(program.parameters) > _MOST_PARAMETER_BYTES:
        raise FuseError(f"the kernel would have more than {_MOST_PARAMETER_BYTES // 8} parameters")
    names = "".join(f"    {name},\n" for name in program.parameters)
    body = "\n".join(lines[:-1] or lines)
    program.source = f"{_HEADER}def fused(\n{names}    ARCH: tl.constexpr,\n):\n{body}\n"
    return program
