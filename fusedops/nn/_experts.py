"""A stack of experts' matrices that stays packed."""

from __future__ import annotations

import torch
from torch import Tensor

from fusedops._formats.weight import PackedWeight
from fusedops._parameter.products import experts

from ._layer import Layer


class QuantizedExperts(Layer):
    """`fusedops.linear_experts` as a layer: one linear layer per expert.

    Args:
        weight: `[num_experts, out_features, in_features]`.
        bias: `[num_experts, out_features]`.
        dtype: that of `weight`. By default that of the bias, else torch's default.
    """

    _axes = ("num_experts", "out_features", "in_features")
    bias: torch.nn.Parameter | None
    num_experts: int
    out_features: int
    in_features: int

    def __init__(
        self, weight: PackedWeight, bias: Tensor | None = None, *, dtype: torch.dtype | None = None
    ) -> None:
        self._start(weight, bias, dtype)

    def forward(self, input: Tensor, expert_ids: Tensor, bias: Tensor | None = None) -> Tensor:
        """`[T, in_features]` or `[T, S, in_features]`, and ids `[T, S]`, to `[T, S, out_features]`.

        A `bias` takes the place of the layer's own.
        """
        weight, held_bias = self._operands()
        return experts(input, weight, False, expert_ids, held_bias if bias is None else bias)
