"""Affine dequantization per tensor, per channel and per block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import dtypes
from ..affine import Affine
from ..checks import Result, check_dtype, check_tensor
from ..registry import Op, register
from . import parameters
from .parameters import as_tensor, block_counts
from .samples import random_int8, random_scales


def _checking(check_parameters: Callable[..., None]) -> Callable[..., Result]:
    def check(q: Tensor, *rest: Any) -> Result:
        check_tensor("q", q, dtypes.QUANTIZED)
        dtype = torch.float32 if rest[-1] is None else rest[-1]
        check_dtype("out_dtype", dtype, dtypes.RESULTS)
        check_parameters("q", q, *rest[:-1])
        return Result(q.shape, dtype, (q,))

    return check


def _sample(shape: Sequence[int], counts: Sequence[int], device: str) -> tuple[Tensor, ...]:
    return random_int8(shape, device), random_scales(counts, device), random_int8(counts, device)


register(
    Op(
        "dequantize_per_tensor",
        "Tensor q, Tensor scale, Tensor? zero_point=None, ScalarType? out_dtype=None",
        _checking(parameters.check_per_tensor),
        lambda shape, device: (*_sample(shape, (), device), torch.float16),
        affine=Affine,
    )
)
register(
    Op(
        "dequantize_per_channel",
        "Tensor q, Tensor scales, Tensor? zero_points, int axis, ScalarType? out_dtype=None",
        _checking(parameters.check_per_channel),
        lambda shape, device: (*_sample(shape, shape[:1], device), 0, torch.float16),
        affine=lambda q, scales, zeros, axis, dtype: Affine(q, scales, zeros, dtype, axis=axis),
    )
)
register(
    Op(
        "dequantize_per_block",
        "Tensor q, Tensor scales, Tensor? zero_points, int[] block_size, "
        "ScalarType? out_dtype=None",
        _checking(parameters.check_per_block),
        lambda shape, device: (
            *_sample(shape, block_counts(shape, [1, 32]), device),
            [1, 32],
            torch.bfloat16,
        ),
        affine=lambda q, scales, zeros, sizes, dtype: Affine(q, scales, zeros, dtype, blocks=sizes),
    )
)
_ops = torch.ops.fusedops


def dequantize_per_tensor(
    q: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`(q - zero_point) * scale`, computed in float32 (float64 if the result is) and rounded once.

    Args:
        q: int8, uint8, int16, uint16, int32, float8_e4m3fn or float8_e5m2.
        scale: a number, or a one-element tensor of any float dtype.
        zero_point: a number, a one-element tensor of any integer or float dtype, or None.
        out_dtype: a float dtype. By default that of `out`, else float32.
        out: where to write the result. It must have the shape of `q` and not overlap an input.
    """
    scale = as_tensor(scale)
    zero_point = None if zero_point is None else as_tensor(zero_point)
    if out is None:
        return _ops.dequantize_per_tensor.default(q, scale, zero_point, out_dtype)
    return _ops.dequantize_per_tensor.out(q, scale, zero_point, out_dtype, out=out)


def dequantize_per_channel(
    q: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    axis: int,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`dequantize_per_tensor` with a scale and a zero point for each index along `axis`.

    `scales` and `zero_points` are vectors, and may carry dimensions of size 1, such as `[N, 1]`.
    """
    if out is None:
        return _ops.dequantize_per_channel.default(q, scales, zero_points, axis, out_dtype)
    return _ops.dequantize_per_channel.out(q, scales, zero_points, axis, out_dtype, out=out)


def dequantize_per_block(
    q: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    block_size: Sequence[int],
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`dequantize_per_tensor` with a scale and a zero point for each block.

    `block_size` has an entry per dimension of `q`: `[1, 128]` is groups of 128 along rows. `scales`
    and `zero_points` have the shape `ceil(q.shape / block_size)`, so the last block may be ragged.
    """
    if out is None:
        return _ops.dequantize_per_block.default(q, scales, zero_points, block_size, out_dtype)
    return _ops.dequantize_per_block.out(q, scales, zero_points, block_size, out_dtype, out=out)
