"""Triton source for one loop, and the arguments that launch it.

The text is made of our templates and numbered names. Sizes, strides and the user's numbers are
arguments, so they cause no new kernel and never become code. To serve every size, a loop has up to
three bodies, and each program runs one:

- "vectors": 16 bytes at a time, when rows are whole vectors;
- "lanes": the same for dense tensors, and an element at a time for the others;
- "elements": what is left after the last vector, or everything if a pointer is unaligned.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import torch

from fusedops._core.dtypes import name_of

from .._graph.operations import OPERATIONS, register_of
from .._scheduling.loops import Access, Loop, Tile
from .._scheduling.steps import Scalar, Step

_REGISTERS = {torch.int32: "i32", torch.int64: "i64", torch.float32: "fp32", torch.float64: "fp64"}
_MOST_32_BIT_ELEMENTS = 2**31 - 2**27  # programs count past the end before they mask
_REREAD_ELEMENTS = 1 << 20  # a smaller operand stays in the cache by itself


class Parameter(NamedTuple):
    """`value` is an Access, a Scalar, a Divisor or a number. `unaligned` replaces a number."""

    type: str
    value: Any
    unaligned: int | None = None


class Divisor(NamedTuple):
    scalar: Scalar
    part: str  # "multiplier" or "header"


@dataclass
class GpuProgram:
    source: str = ""
    parameters: dict[str, Parameter] = field(default_factory=dict)
    alignments: dict[str, int] = field(default_factory=dict)  # bytes, where vectors are possible
    needs_aligned: list[str] = field(default_factory=list)  # those of them that these sizes use
    programs: int = 0
    unaligned_programs: int = 0


def _partner(access: Access) -> Access:
    return access._replace(offset=access.offset ^ 1)


def _pattern(loop: Loop, access: Access) -> str:
    """An "even" and an "odd" access interleave, and so share their vectors."""
    if access.strides[0] == 2 and _partner(access) in loop.accesses:
        return "odd" if access.offset % 2 else "even"
    if access.strides == (1, *accumulate(loop.sizes[:-1], mul)):
        return "dense"
    return {1: "rows", 0: "uniform"}.get(access.strides[0], "scattered")


def _conversion(value: str, source: torch.dtype, target: torch.dtype) -> str:
    """Dtypes that are not register types are held as their bits."""
    if source not in _REGISTERS:
        return f'decode({value}, "{name_of(source)}", ARCH).to(tl.{name_of(target)})'
    if target in _REGISTERS:
        return f"{value}.to(tl.{name_of(target)})"
    if target.is_floating_point:
        return f'encode({value}, "{name_of(target)}", ARCH)'
    return f"{value}.to(tl.uint{8 * target.itemsize})"


class LoopWriter:
    def __init__(self, program: GpuProgram, loop: Loop, number: int, tile: Tile) -> None:
        self.program, self.loop, self.tile = program, loop, tile
        self.suffix = f"_{number}" if number else ""
        self.lines: list[str] = []
        self.level = 1
        self.patterns = [_pattern(loop, access) for access in loop.accesses]
        # For the accesses that take vectors, the bytes that a lane covers.
        self.widths = {
            at: loop.accesses[at].dtype.itemsize * loop.accesses[at].strides[0]
            for at, kind in enumerate(self.patterns)
            if kind in ("dense", "rows", "even")
        }
        self.lanes = 16 // max(self.widths.values(), default=16)
        reach = max(
            sum(
                stride * (size - 1) for stride, size in zip(access.strides, loop.sizes, strict=True)
            )
            for access in loop.accesses
        )
        self.index_bits = 32 if max(loop.count, reach) <= _MOST_32_BIT_ELEMENTS else 64

    def line(self, text: str) -> None:
        self.lines.append("    " * self.level + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self.level += 1
        yield
        self.level -= 1

    def parameter(self, name: str, kind: str, value: Any, unaligned: int | None = None) -> str:
        self.program.parameters[name + self.suffix] = Parameter(kind, value, unaligned)
        return name + self.suffix

    def index(self, name: str, value: int, unaligned: int | None = None) -> str:
        return self.parameter(name, f"i{self.index_bits}", value, unaligned)

    def pointer(self, at: int) -> str:
        access = self.loop.accesses[at]
        kind = _REGISTERS.get(access.dtype, f"u{8 * access.dtype.itemsize}")
        return self.parameter(f"{'out' if access.is_output else 'in'}{at}", f"*{kind}", access)

    @property
    def has_whole_vectors(self) -> bool:
        return self.loop.sizes[0] % self.lanes == 0 and all(
            value % (self.lanes * access.strides[0]) == 0
            for access, kind in zip(self.loop.accesses, self.patterns, strict=True)
            if kind in ("rows", "even")
            for value in (access.offset, *access.strides[1:])
        )

    def write(self) -> list[str]:
        loop, lanes, threads = self.loop, self.lanes, 32 * self.tile.warps
        pairs = list(zip(loop.accesses, self.patterns, strict=True))
        all_dense = all(kind == "dense" or not any(access.strides) for access, kind in pairs)
        bodies = ["vectors"] if lanes > 1 else []
        bodies += ["lanes"] if "dense" in self.patterns and not all_dense else []
        chosen = "vectors" if self.has_whole_vectors or all_dense else "lanes"
        if chosen not in bodies or any(
            access.offset % lanes for access, kind in pairs if kind == "dense"
        ):
            chosen = "elements"
        done = 0 if chosen == "elements" else loop.count // lanes * lanes

        for at, width in self.widths.items():
            self.program.alignments[self.pointer(at)] = lanes * width
            if chosen == "vectors" or (chosen == "lanes" and self.patterns[at] == "dense"):
                self.program.needs_aligned.append(self.pointer(at))
        for body in bodies:
            end = done if body == chosen else 0
            vectors = threads * self.tile.depth
            self.write_body(body, lanes, vectors, (0, end), (0, 0))
        depth = 8 if len(loop.steps) <= 64 else 1
        self.write_body("elements", 1, threads * depth, (done, loop.count), (0, loop.count))
        return self.lines

    def ways(self, begin: int, end: int) -> int:
        """Programs that reread a large operand along the outermost axis are made neighbours."""
        outer = self.loop.sizes[-1]
        return outer if (end - begin) // outer >= _REREAD_ELEMENTS else 1

    def write_body(
        self,
        body: str,
        lanes: int,
        vectors: int,
        aligned: tuple[int, int],
        unaligned: tuple[int, int],
    ) -> None:
        """Each pair is the range of elements that the body takes, by the pointers' alignment."""
        program, loop = self.program, self.loop
        rereads = len(loop.sizes) > 1 and any(
            any(access.strides) for access in loop.accesses if access.strides[-1] == 0
        )
        ranges = (aligned, unaligned)
        ways = [self.ways(*pair) if rereads else 1 for pair in ranges]
        programs = [
            -(-(end - begin) // (lanes * vectors * count)) * count
            for (begin, end), count in zip(ranges, ways, strict=True)
        ]
        count = self.parameter(f"{body}_programs", "i32", *programs)
        program.programs += programs[0]
        program.unaligned_programs += programs[1]

        with self.block(f"if (program >= 0) & (program < {count}):"):
            tile = "program"
            if rereads:
                tile = (
                    f"interleave(program, {count}, {self.parameter(f'{body}_ways', 'i32', *ways)})"
                )
            tile += ".to(tl.int64)" if self.index_bits == 64 else ""
            end = self.index(f"{body}_end", aligned[1], unaligned[1])
            numbered = f"{tile} * {vectors} + tl.arange(0, {vectors})"
            if lanes == 1:
                self.line(f"wanted = {self.index('begin', aligned[0], unaligned[0])} + {numbered}")
            else:
                self.line(f"wanted = ({numbered}) * {lanes}")
            self.write_tile(body, lanes, end)
        self.line(f"program -= {count}")

    def write_tile(self, body: str, lanes: int, end: str, start: str = "") -> None:
        """The steps for the positions in `wanted` that lie before `end`."""
        self.line(f"index = {start}tl.minimum(wanted, {end} - {lanes})")
        self.line(
            f"inside = wanted < {end}" if lanes == 1 else f"inside = (wanted < {end})[:, None]"
        )
        self.write_positions(body, lanes)
        self.write_steps(body, lanes)

    def write_positions(self, body: str, lanes: int) -> None:
        if all(
            kind == "dense" or not (any(access.strides) or access.is_output)
            for access, kind in zip(self.loop.accesses, self.patterns, strict=True)
        ):
            return
        rest = f"index[:, None] + tl.arange(0, {lanes})" if body == "lanes" else "index"
        bits = self.index_bits
        for axis, size in enumerate(self.loop.sizes[:-1]):
            shift = (size - 1).bit_length()  # as in csrc/core/divider.h
            multiplier = (((1 << shift) - size) << bits) // size + 1
            divisor = [
                self.index(f"size{axis}", size),
                self.parameter(f"multiplier{axis}", f"u{bits}", multiplier),
                self.parameter(f"shift{axis}", f"u{bits}", shift),
            ]
            outer = f"i{axis + 1}"
            self.line(f"i{axis}, {outer} = split_axis({rest}, {', '.join(divisor)})")
            rest = outer
        if len(self.loop.sizes) == 1:
            self.line(f"i0 = {rest}")

    def address(self, at: int, body: str, lanes: int) -> str:
        access, pattern, pointer = self.loop.accesses[at], self.patterns[at], self.pointer(at)
        if pattern == "dense":
            return (
                f"{pointer} + index"
                if lanes == 1
                else f"vector_pointers({pointer}, index, {lanes})"
            )
        terms = [
            "i0"
            if (axis, stride) == (0, 1)
            else "i0 * 2"
            if (axis, pattern) == (0, "even")
            else f"i{axis} * {self.index(f'stride{at}_axis{axis}', stride)}"
            for axis, stride in enumerate(access.strides)
            if stride
        ]
        offset = " + ".join(terms)
        if not terms:
            return pointer
        if body != "vectors" or pattern == "uniform":
            return f"{pointer} + ({offset})"
        if pattern in ("rows", "even"):
            return f"vector_pointers({pointer}, {offset}, {lanes * access.strides[0]})"
        step = self.index(f"stride{at}_axis0", access.strides[0])
        return f"{pointer} + (({offset})[:, None] + tl.arange(0, {lanes}) * {step})"

    def load(self, at: int, body: str, lanes: int) -> str:
        strides = self.loop.accesses[at].strides
        policy = ', eviction_policy="evict_last"' if 0 in strides else ""
        per_vector = body == "vectors" and self.patterns[at] == "uniform" and any(strides)
        return f"tl.load({self.address(at, body, lanes)}{policy})" + "[:, None]" * per_vector

    def mask(self, at: int, body: str) -> str:
        mask = "inside"
        for axis, stride in enumerate(self.loop.accesses[at].strides):
            if stride == 0:
                mask += f" & (i{axis} == 0)" + "[:, None]" * (body == "vectors")
        return mask

    def write_loads(self, names: dict[int, str], body: str, lanes: int) -> None:
        """`names` says what to call the value of each access."""
        for at, name in names.items():
            if body != "vectors" or self.patterns[at] not in ("even", "odd"):
                self.line(f"{name} = {self.load(at, body, lanes)}")
            elif self.patterns[at] == "even":
                odd = names[self.loop.accesses.index(_partner(self.loop.accesses[at]))]
                self.line(f"{name}, {odd} = load_pairs({self.address(at, body, lanes)})")

    def write_stores(self, values: dict[int, str], body: str, lanes: int) -> None:
        for at, value in values.items():
            pattern = self.patterns[at] if body == "vectors" else None
            if pattern == "odd":
                continue
            address, mask = self.address(at, body, lanes), self.mask(at, body)
            if pattern == "even":
                odd = values[self.loop.accesses.index(_partner(self.loop.accesses[at]))]
                self.line(f"store_pairs({address}, {value}, {odd}, {mask})")
            elif pattern == "uniform":
                self.line(f"tl.store(({address} + index * 0)[:, None], {value}, mask={mask})")
            else:
                self.line(f"tl.store({address}, {value}, mask={mask})")

    def expression(self, number: int, step: Step) -> str:
        operands = [f"t{operand}" for operand in step.operands]
        if step.kind == "scalar":
            return self.parameter(f"scalar{number}", _REGISTERS[step.dtype], step.detail)
        if step.kind == "number":
            return f"tl.full((), {step.detail.constant!r}, tl.{name_of(step.dtype)})"
        if step.kind == "convert":
            source = self.loop.steps[step.operands[0]]
            was_narrowed = source.kind == "convert" and source.dtype == torch.bfloat16
            if was_narrowed and step.dtype == torch.float32:
                (wide,) = source.operands
                if self.loop.steps[wide].dtype == torch.float32:
                    return f"round_to_bfloat16(t{wide}, ARCH)"
            return _conversion(operands[0], source.dtype, step.dtype)
        if step.kind == "divide_by":
            header = self.parameter(f"header{number}", "i32", Divisor(step.detail, "header"))
            word = f"u{8 * register_of(step.dtype).itemsize}"
            multiplier = self.parameter(f"magic{number}", word, Divisor(step.detail, "multiplier"))
            return f"floor_divide_by({operands[0]}, {header}, {multiplier})"
        template = OPERATIONS[step.kind].triton
        text = template if isinstance(template, str) else template[step.dtype.is_floating_point]
        return text.format(*operands)

    def write_steps(self, body: str, lanes: int) -> None:
        """Loads come first, so that their latencies overlap."""
        steps = list(enumerate(self.loop.steps))
        loads = [(number, step) for number, step in steps if step.kind == "load"]
        by_table = (
            body == "vectors"
            and not any(step.kind in ("reduce", "across_row") for _, step in steps)
            and [self.patterns[step.detail] for _, step in loads] in (["dense"], ["rows"])
            and loads[0][1].dtype.itemsize == 1
            and any(
                s.kind == "divide_by" or getattr(OPERATIONS.get(s.kind), "slow", 0)
                for _, s in steps
            )
        )
        names = {step.detail: "entries" if by_table else f"t{number}" for number, step in loads}
        self.write_loads(names, body, lanes)
        if by_table:
            # Given a literal range, Triton 3.6's LLVM folds `int8(128 + n) < 0` to false.
            every_byte = f"{self.parameter('first_byte', 'i32', 0)} + tl.arange(0, 256)"
            self.line(f"t{loads[0][0]} = ({every_byte}).to(tl.uint8)")
        for number, step in steps:
            if step.access is None:
                self.line(f"t{number} = {self.expression(number, step)}")
        value = "look_up(t{}, entries)" if by_table else "t{}"
        stores = (step for _, step in steps if step.kind == "store")
        self.write_stores(
            {store.detail: value.format(*store.operands) for store in stores}, body, lanes
        )
