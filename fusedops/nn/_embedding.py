"""An embedding whose table stays packed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedops._core.dtypes import name_of
from fusedops._formats.weight import PackedWeight

from ._parallel import Shardable

_embedding = torch.ops.fusedops.embedding.default


class QuantizedEmbedding(Shardable, torch.nn.Embedding):  # type: ignore[override]
    """Looks up rows of a packed `[num_embeddings, embedding_dim]`, and decodes only those.

    Args:
        dtype: that of the result; by default torch's. Casting the module changes it.
    """

    _axes = ("num_embeddings", "embedding_dim")
    padding_idx = max_norm = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False

    def __init__(self, weight: PackedWeight, *, dtype: torch.dtype | None = None) -> None:
        self._start(*self._spelled(weight), None, dtype)

    def _start(self, op: str, options: Any, tensors: Any, bias: Any, dtype: Any) -> None:
        if bias is not None:
            raise TypeError("bias cannot be given: an embedding has none")
        super()._start(op, options, tensors, None, dtype)

    def _extras(self) -> dict[str, Any]:
        # Padded, because accelerate refuses settings of another length.
        return super()._extras() | {"dtype": name_of(self._dtype).ljust(8)}

    def _look_up(self, ids: Tensor) -> Tensor:
        return _embedding(ids, *self._stored(), self._dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self._shard.embedding(self._look_up, input) if self._shard else self._look_up(input)
