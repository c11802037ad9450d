"""How `quantize_model` packs a weight."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from fusedops._core.checks import names_of
from fusedops._core.dtypes import SYMMETRIC_TARGETS
from fusedops._formats.weight import PackedWeight, options_of
from fusedops._ops.pack import pack, spelled
from fusedops._ops.quantize import quantize_dynamic
from fusedops._triton_kernels.facts.encoders import ENCODERS, TABLES

from . import _twins
from ._holder import Holder
from ._linear import QuantizedLinear
from ._plan import listed

# For a width that the format's block does not divide. Each is at least as exact.
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_ANY_WIDTH = "int8"


class Recipe:
    """Checks its settings at once, so that no model is left half converted."""

    def __init__(
        self, format: torch.dtype | str, group_size: int | None, symmetric: bool, nested: bool
    ) -> None:
        self.format: Any = spelled(format) if isinstance(format, str) else format
        self.is_named = isinstance(format, str)
        self._size = None if group_size is None else operator.index(group_size)
        self._options: dict[str, Any] = {"symmetric": symmetric, "nested": nested}
        self._fell_back: dict[str, list[str]] = {}
        if self.is_named:
            try:
                self._packed(torch.empty(0, 0, device="meta"), str(self.format), self._size)
            except RuntimeError as error:
                raise ValueError(str(error).removeprefix("pack: ")) from None
        elif format not in SYMMETRIC_TARGETS:
            raise ValueError(
                f"dtype is {format}, but must be one of {names_of(SYMMETRIC_TARGETS)}, or the name "
                "of a format"
            )
        elif self._size is not None and self._size < 1:
            raise ValueError(f"group_size is {group_size}, but must be positive or None")
        elif nested or not symmetric:
            raise ValueError("nested and symmetric need the name of a format, such as 'int8'")

    def _packed(self, weight: Tensor, format: str, size: int | None) -> PackedWeight:
        weight = weight.float() if weight.dtype == torch.float64 else weight
        options = self._options if format == self.format else {}
        return pack(weight, format, group_size=size, **options)

    def pack(self, name: str, weight: Tensor) -> PackedWeight:
        columns, format, size = weight.shape[-1], self.format, self._size
        if not self.is_named:
            block = [1] * (weight.dim() - 1) + [size or max(columns, 1)]
            return PackedWeight.affine(*quantize_dynamic(weight, block, format), None, block)
        while format not in TABLES and columns % (ENCODERS[format].group or size or 1):
            format, size = _FALLBACKS.get(format, _ANY_WIDTH), None
        if (format, size) != (self.format, self._size):
            shown = f"{format} per row" if format == _ANY_WIDTH else format
            self._fell_back.setdefault(shown, []).append(name)
        return self._packed(weight, format, size)

    @property
    def notes(self) -> list[str]:
        return [
            f"{listed(names)} got {format} (a block of {self.format} does not divide the width)"
            for format, names in self._fell_back.items()
        ]

    def twin(self, layer: Any, weight: PackedWeight) -> Holder:
        if self.is_named or isinstance(layer, torch.nn.Embedding):
            return _twins.quantized_twin(layer, weight)
        call = ("dequantize_per_block", weight.q, weight.scales, None, options_of(weight))
        return _twins.adopt(
            QuantizedLinear(*call, bias=layer.bias, dtype=layer.weight.dtype), layer
        )
