"""`(x - zero) * scale`: the computation behind the scale and dequantize ops, or its inverse.

The reference, gradients, batching, sharding and lowering are each written once, on this form.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .dtypes import compute_dtype, round_once
from .symbolic import surely

# A block size that covers any dimension, so that it need not name a symbolic size.
WHOLE_AXIS = 2**62

LARGEST_ZERO = 2.0**20  # quantize clamps a zero point to this size


class Follows(NamedTuple):
    """Position p along an axis of the result uses position p // block along `dim` of an operand."""

    dim: int
    block: int


class Affine(NamedTuple):
    """Operands broadcast, unless `axis` names their channel or `blocks` gives their block sizes.

    The first three fields are also the op's first arguments. They are tensors, or Inductor's
    stand-ins for them.
    """

    x: Any
    scale: Any  # or a number
    zero: Any  # or None
    out_dtype: torch.dtype
    axis: int | None = None
    blocks: Sequence[int] | None = None
    limits: tuple[int, int] | None = None  # if given: `round(x / scale) + zero`, clamped to these

    @property
    def compute(self) -> torch.dtype:
        return torch.float32 if self.limits else compute_dtype(self.x.dtype, self.out_dtype)

    def axes(self, position: int, rank: int) -> dict[int, Follows]:
        """The axes of the result along which operand `position` (0 is x) varies."""
        shape = self[position].shape  # type: ignore[union-attr]
        dims = [dim for dim, size in enumerate(shape) if not surely(size == 1)]
        if position > 0 and self.axis is not None:
            return {self.axis % rank: Follows(dims[0], 1)} if dims else {}
        blocks = self.blocks if position > 0 and self.blocks else [1] * len(shape)
        return {rank - len(shape) + dim: Follows(dim, blocks[dim]) for dim in dims}

    def aligned_shape(self, position: int, rank: int) -> list[int]:
        """The operand's shape with one dimension per axis of the result."""
        operand: Any = self[position]
        axes = self.axes(position, rank)
        return [operand.shape[axes[axis].dim] if axis in axes else 1 for axis in range(rank)]

    def spread(self, position: int, values: Tensor, shape: Sequence[int]) -> Tensor:
        """Values shaped like an operand, in the compute dtype, made to broadcast to `shape`."""
        values = values.to(self.compute)
        if values.dim() > 0:
            values = values.reshape(self.aligned_shape(position, len(shape)))
        for axis, (_, block) in self.axes(position, len(shape)).items():
            if block > 1:
                values = values.repeat_interleave(block, axis).narrow(axis, 0, shape[axis])
        return values

    def collect(self, position: int, values: Tensor) -> Tensor:
        """The adjoint of `spread`: per element of an operand, the sum over where it is used."""
        rank = values.dim()
        axes = self.axes(position, rank)
        if constant := [axis for axis in range(rank) if axis not in axes]:
            values = values.sum(constant, keepdim=True)
        for axis, (_, block) in axes.items():
            if block > 1:
                if missing := -values.shape[axis] % block:
                    values = torch.constant_pad_nd(
                        values, [0, 0] * (rank - 1 - axis) + [0, missing]
                    )
                before, size, after = (
                    values.shape[:axis],
                    values.shape[axis],
                    values.shape[axis + 1 :],
                )
                values = values.reshape(*before, size // block, block, *after).sum(axis + 1)
        return values.reshape(self[position].shape)  # type: ignore[union-attr]

    def centred(self) -> Tensor:
        values = self.x.to(self.compute)
        return values if self.zero is None else values - self.spread(2, self.zero, values.shape)

    def factor(self, shape: Sequence[int]) -> Tensor | float:
        return self.spread(1, self.scale, shape) if isinstance(self.scale, Tensor) else self.scale

    def _quantized(self, lowest: int, highest: int) -> Tensor:
        x = self.x.float()
        scale = self.spread(1, self.scale, x.shape)
        # A GPU would multiply by the reciprocal of a host scalar.
        values = x / (scale if scale.device == x.device else x.new_full((), scale.item()))
        zero = x.new_zeros(()) if self.zero is None else self.spread(2, self.zero, x.shape)
        zero = zero.nan_to_num(0.0).clamp(-LARGEST_ZERO, LARGEST_ZERO)
        if self.out_dtype.is_floating_point:
            return (values - (0.0 - zero)).clamp(lowest, highest).to(self.out_dtype)
        values = values.nan_to_num(0.0).round() + zero.round()
        return values.clamp(lowest, highest).to(self.out_dtype)

    def reference(self, shape: Sequence[int]) -> Tensor:
        if self.limits:
            return self._quantized(*self.limits)
        return round_once(self.centred() * self.factor(shape), self.out_dtype)
