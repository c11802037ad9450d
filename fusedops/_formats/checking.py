"""Checks the tensors of any format against its row. It mirrors csrc/ops/weight.cpp."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusedops._core.checks import (
    BadArgument,
    check_contiguous,
    check_device,
    check_tensor,
    is_host_scalar,
)
from fusedops._core.dtypes import named
from fusedops._core.symbolic import agree, surely
from fusedops._triton_kernels.facts.formats import BLOCKS, CODES, ROWS, SCALES, SLOTS
from fusedops._triton_kernels.facts.rows import MOST_ELEMENTS, Let, Part, Row, up


class Stored(NamedTuple):
    """A weight as an op takes it. `Stored.of` fills the slots."""

    codes: Any
    scales: Any
    zeros: Any
    table: Any
    outer_scales: Any
    scale_table: Any
    format: str
    options: Sequence[int] | None

    @staticmethod
    def of(format: str, options: Sequence[int], *tensors: Any) -> Stored:
        padded: Any = [*tensors, *[None] * (len(SLOTS) - len(tensors))]
        return Stored(*padded, format, tuple(options) or None)  # type: ignore[call-arg]


def find_row(argument: str, name: str, only_blocks: bool = False) -> Row:
    names = BLOCKS if only_blocks else ROWS
    if name not in names:
        raise BadArgument(f"{argument} is '{name}', but must be one of {', '.join(names)}")
    return ROWS[name]


class Checked:
    """A valid weight. It is the `w` of its row's formulas, so it has their names as attributes."""

    N: Any
    K: Any
    bits = 4
    flags = 0
    group: Any
    groups: Any

    def __init__(self, stored: Stored) -> None:
        self.row = row = find_row("format", stored.format)
        self.tensors: list[Any] = list(stored[: len(SLOTS)])
        options, count = list(stored.options or ()), len(row.options)
        if len(options) < count or (len(options) > count and not row.flat):
            raise BadArgument(f"options is {options}, but {row.name} takes {count}")
        for name, value in zip(row.options, options, strict=False):
            setattr(self, name, value)

        self.parts: dict[int, Part] = {}
        for part in row.parts:
            if part.slot not in self.parts and part.when(self):
                self.parts[part.slot] = part
                self.tensors[part.slot] = self.admitted(part, self.tensors[part.slot])
        self._find_stack(options[count:])
        for step in row.steps:
            if isinstance(step, Let):
                setattr(self, step.name, step.formula(self))
            elif not step.holds(self):
                raise BadArgument(step.otherwise.format(**vars(self)))
        for slot, part in self.parts.items():
            if self.has(slot):
                self.tensors[slot] = self._checked(part, self.tensors[slot], part.sizes(self))
        # A symbolic size is left to the real call, as a guard would limit the range of an export.
        if type(self.N * self.K) is int and self.N * self.K > MOST_ELEMENTS:
            raise BadArgument(
                f"a matrix of {self.N} x {self.K} is too large; the limit is 2^33 elements"
            )
        self.shape = options[count:] if row.flat else [*self.stack, self.N, self.K][self.is_row :]

    def has(self, slot: int) -> bool:
        return self.tensors[slot] is not None

    def rank(self, slot: int) -> int:
        return self.tensors[slot].dim()

    def size(self, slot: int, dim: int) -> Any:
        shape = [1, 1, *self.tensors[slot].shape]
        if slot == CODES and self.in_blocks:
            shape = [*shape[:-2], shape[-2] * shape[-1]]
        return shape[dim]

    def matrix(self, slot: int) -> Any:
        """A tensor with its dimension for N before that for K, or None."""
        tensor = self.tensors[slot]
        return tensor.mT if tensor is not None and self.parts[slot].axes == "KN" else tensor

    def admitted(self, part: Part, tensor: Any) -> Any:
        if tensor is not None or not part.optional:
            check_tensor(part.name, tensor, named(part.dtypes))
            if not (part.shared and not part.axes and is_host_scalar(tensor)):
                codes = tensor if part.slot == CODES else self.tensors[CODES]
                check_device(part.name, tensor, self.row.parts[0].name, codes)
        return tensor

    def shaped(self, part: Part, tensor: Tensor, shape: list[Any]) -> Tensor:
        if not agree(tensor.shape, shape):
            codes = f"{self.parts[CODES].name} (shape {list(self.tensors[CODES].shape)})"
            raise BadArgument(
                f"{part.name} has shape {list(tensor.shape)}, but {codes} needs {shape}"
            )
        return tensor

    def _find_stack(self, flat_shape: list[Any]) -> None:
        row, codes = self.row, self.tensors[CODES]
        for slot in SLOTS:
            if self.has(slot) and slot not in self.parts:
                raise BadArgument(f"{row.name} has no tensor in place {slot}")
        shape, self.itemsize = list(codes.shape), codes.itemsize
        if len(shape) < row.least_rank:
            raise BadArgument(
                f"{self.parts[CODES].name} has shape {shape}, but needs at least {row.least_rank} "
                "dimensions"
            )
        self.in_blocks = bool(
            row.block_axis
            and 1 < len(shape) == self.rank(SCALES) + 1
            and surely(shape[-1] == row.block_axis)
        )
        shape = flat_shape if row.flat else shape[: len(shape) - self.in_blocks]
        self.stack, self.is_row = shape[:-2], len(shape) < 2
        if row.flat:
            known = [size for size in shape if type(size) is int and size]
            if any(size < 0 for size in known) or math.prod(known) > MOST_ELEMENTS:
                raise BadArgument(
                    f"shape is {shape}, but needs sizes from 0 up and at most 2^33 elements"
                )
            self.count, self.shape = math.prod(shape), shape
            self.N, self.K = [1, 1, *shape][-2:]

    def _checked(self, part: Part, tensor: Tensor, sizes: Sequence[Any]) -> Tensor:
        is_codes = part.slot == CODES
        if part.axes:
            part_sizes = list(sizes[self.is_row and len(sizes) > 1 :])
            stack = [] if part.shared and tensor.dim() == len(part_sizes) else self.stack
            return tensor if is_codes else self.shaped(part, tensor, [*stack, *part_sizes])
        is_single = part.shared and surely(tensor.numel() == 1)
        needed = sizes[0] * (1 if self.row.flat or is_single else math.prod(self.stack))
        if not agree([tensor.numel()], [needed]):
            if is_codes:
                raise BadArgument(
                    f"{part.name} has {tensor.numel() * self.itemsize} bytes, but shape "
                    f"{self.shape} needs {up(self.count, 2)}"
                )
            raise BadArgument(f"{part.name} has {tensor.numel()} elements, but needs {needed}")
        if is_codes or tensor.dim() != 1:
            check_contiguous(part.name, tensor)
        return tensor
