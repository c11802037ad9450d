"""How `quantize_model` packs a weight."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from fusedops._core.checks import names_of
from fusedops._core.dtypes import SYMMETRIC_TARGETS
from fusedops._formats.weight import PackedWeight, options_of
from fusedops._ops.quantize import quantize_dynamic

from . import _twins
from ._holder import Holder
from ._linear import QuantizedLinear


class Recipe:
    def __init__(self, dtype: torch.dtype, group_size: int | None) -> None:
        if dtype not in SYMMETRIC_TARGETS:
            raise ValueError(f"dtype is {dtype}, but must be one of {names_of(SYMMETRIC_TARGETS)}")
        if group_size is not None and operator.index(group_size) < 1:
            raise ValueError(f"group_size is {group_size}, but must be positive or None")
        self.dtype, self.group_size = dtype, group_size and operator.index(group_size)
        self.notes: list[str] = []

    def pack(self, name: str, weight: Tensor) -> PackedWeight:
        block = [1] * (weight.dim() - 1) + [self.group_size or max(weight.shape[-1], 1)]
        q, scales = quantize_dynamic(weight, block, self.dtype)
        return PackedWeight.affine(q, scales, None, block)

    def twin(self, layer: Any, weight: PackedWeight) -> Holder:
        if isinstance(layer, torch.nn.Embedding):
            return _twins.quantized_twin(layer, weight)
        call = ("dequantize_per_block", weight.q, weight.scales, None, options_of(weight))
        return _twins.adopt(
            QuantizedLinear(*call, bias=layer.bias, dtype=layer.weight.dtype), layer
        )
