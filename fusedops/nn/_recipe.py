"""How `quantize_model` packs a weight."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._core.checks import names_of
from fusedops._core.dtypes import SYMMETRIC_TARGETS
from fusedops._formats import weighted_search
from fusedops._formats.weight import PackedWeight
from fusedops._ops.pack import pack, spelled
from fusedops._ops.quantize import quantize_dynamic
from fusedops._triton_kernels.facts.encoders import ENCODERS, TABLES

from ._selection import listed

# For a width that the format's block does not divide. Each is at least as exact.
FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_ANY_WIDTH = "int8"
METHOD = "fusedops"


class Request(dict[str, Any]):
    """A `quantization_config`. transformers takes a dict, and diffusers needs these members."""

    quant_method = enum.Enum("Method", {"FUSEDOPS": METHOD}, type=str).FUSEDOPS  # type: ignore[attr-defined]

    def __init__(self, fields: Any = ()) -> None:
        super().__init__({"quant_method": METHOD} | dict(fields))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Request:
        return cls(fields)

    def to_dict(self) -> dict[str, Any]:
        return dict(self)


def importance_for(
    importance: Mapping[str, Tensor], name: str, shape: Sequence[int]
) -> Tensor | None:
    """For a weight `[..., N, K]`. llama.cpp's files have it flat."""
    if (values := importance.get(name)) is None:
        return None
    *stack, _, columns = shape
    if not isinstance(values, Tensor) or values.numel() not in (
        columns,
        math.prod(stack) * columns,
    ):
        raise ValueError(f"the importance of {name} must be a tensor of shape {[*stack, columns]}")
    if not ((values >= 0) & values.isfinite()).all():
        raise ValueError(f"the importance of {name} must be finite, and not negative")
    return values.flatten() if values.numel() == columns else values.reshape(*stack, columns)


class Recipe:
    """Checks its settings at once, so that no model is left half converted."""

    def __init__(
        self, format: torch.dtype | str, group_size: int | None, symmetric: bool, nested: bool
    ) -> None:
        self.format: Any = spelled(format) if isinstance(format, str) else format
        self.is_named = isinstance(format, str)
        self._size = None if group_size is None else operator.index(group_size)
        self._options: dict[str, Any] = {"symmetric": symmetric, "nested": nested}
        if self.is_named:
            try:
                self._packed(torch.empty(0, 0, device="meta"), str(self.format), self._size)
            except RuntimeError as error:
                raise ValueError(str(error).removeprefix("pack: ")) from None
        elif format not in SYMMETRIC_TARGETS:
            raise ValueError(
                f"format is {format}, but must be one of {names_of(SYMMETRIC_TARGETS)}, or the "
                "name of a format"
            )
        elif self._size is not None and self._size < 1:
            raise ValueError(f"group_size is {group_size}, but must be positive or None")
        elif nested or not symmetric:
            raise ValueError("nested and symmetric need the name of a format, such as 'int8'")

    def _packed(
        self, weight: Tensor, format: str, size: int | None, importance: Tensor | None = None
    ) -> PackedWeight:
        weight = weight.float() if weight.dtype == torch.float64 else weight
        options = self._options if format == self.format else {}
        importance = importance if format in weighted_search.FORMATS else None
        return pack(weight, format, group_size=size, importance=importance, **options)

    def _choice_for(self, columns: int) -> tuple[Any, int | None]:
        format, size = self.format, self._size
        while (
            self.is_named
            and format not in TABLES
            and columns % (ENCODERS[format].group or size or 1)
        ):
            format, size = FALLBACKS.get(format, _ANY_WIDTH), None
        return format, size

    def pack(self, weight: Tensor, importance: Tensor | None = None) -> PackedWeight:
        format, size = self._choice_for(weight.shape[-1])
        if self.is_named:
            return self._packed(weight, format, size, importance)
        block = [1] * (weight.dim() - 1) + [size or max(weight.shape[-1], 1)]
        return PackedWeight.affine(*quantize_dynamic(weight, block, format), None, block)

    def notes(self, widths: dict[str, int]) -> list[str]:
        """`widths` are the weights' input features, by name."""
        fell_back: dict[str, list[str]] = {}
        for name, width in widths.items():
            if (choice := self._choice_for(width)) != (self.format, self._size):
                shown = choice[0] + " per row" * (choice[0] == _ANY_WIDTH)
                fell_back.setdefault(shown, []).append(name)
        return [
            f"{listed(names)} got {format} (a block of {self.format} does not divide the width)"
            for format, names in fell_back.items()
        ]
