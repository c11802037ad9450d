"""An embedding whose table stays packed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedops._core.dtypes import name_of
from fusedops._formats.weight import PackedWeight
from fusedops._parameter.products import embedding, ready

from ._layer import Layer


class QuantizedEmbedding(Layer, torch.nn.Embedding):
    """Looks up rows of a packed `[num_embeddings, embedding_dim]`, and decodes only those.

    Args:
        dtype: that of the result; by default torch's. Casting the module changes it.
    """

    _axes = ("num_embeddings", "embedding_dim")
    padding_idx = max_norm = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False

    def __init__(self, weight: PackedWeight, *, dtype: torch.dtype | None = None) -> None:
        self._start(weight, None, dtype)

    def _start(self, weight: Any, bias: Tensor | None, dtype: torch.dtype | None) -> None:
        if bias is not None:
            raise TypeError("bias cannot be given: an embedding has none")
        super()._start(weight, None, dtype)

    def _extras(self) -> dict[str, Any]:
        # Padded, because accelerate refuses settings of another length.
        return {"dtype": name_of(self._parameters["weight"].dtype).ljust(8)}  # type: ignore[union-attr]

    def forward(self, input: Tensor) -> Tensor:
        packed = ready(self._operands()[0])
        return super().forward(input) if packed is None else embedding(input, packed)
