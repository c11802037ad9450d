"""Affine dequantization per tensor, per channel and per block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._core import dtypes
from fusedops._core.affine import WHOLE_AXIS, Affine
from fusedops._core.checks import Result, check_dtype, check_tensor
from fusedops._core.samples import random_int8, random_scales
from fusedops._core.symbolic import as_tensor
from fusedops._formats.checking import Stored

from . import parameters
from .parameters import block_counts
from .registry import AFFINE_TRAITS, Op, register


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


def _as_weight(call: Affine) -> tuple[Stored, bool]:
    """If `q` is a matrix."""
    axes = call.axes(1, 2)
    blocks = [axes[axis].block if axis in axes else WHOLE_AXIS for axis in range(2)]
    counts = call.aligned_shape(1, 2)
    tensors = [
        parameter if parameter is None else parameter.to(call.x.device) for parameter in call[1:3]
    ]
    if call.blocks is None:
        tensors = [tensor if tensor is None else tensor.reshape(counts) for tensor in tensors]
    return Stored.of("affine", blocks, call.x, *tensors), False


def _register(name: str, arguments: str, check: Any, sample: Any, affine: Any) -> Op:
    return register(
        Op(
            name,
            f"Tensor q, {arguments}, ScalarType? out_dtype=None",
            _checking(check),
            sample,
            affine=affine,
            gradient="affine",
            weight=lambda *args: _as_weight(affine(*args)),
            respell=parameters.respelled,
            **AFFINE_TRAITS,
        )
    )


_PER_TENSOR = _register(
    "dequantize_per_tensor",
    "Tensor scale, Tensor? zero_point=None",
    parameters.check_per_tensor,
    lambda shape, device: (*_sample(shape, (), device), torch.float16),
    Affine,
)
_PER_CHANNEL = _register(
    "dequantize_per_channel",
    "Tensor scales, Tensor? zero_points, int axis",
    parameters.check_per_channel,
    lambda shape, device: (*_sample(shape, shape[:1], device), 0, torch.float16),
    lambda q, scales, zeros, axis, dtype: Affine(q, scales, zeros, dtype, axis=axis),
)
_PER_BLOCK = _register(
    "dequantize_per_block",
    "Tensor scales, Tensor? zero_points, int[] block_size",
    parameters.check_per_block,
    lambda shape, device: (
        *_sample(shape, block_counts(shape, [1, 32]), device),
        [1, 32],
        torch.bfloat16,
    ),
    lambda q, scales, zeros, sizes, dtype: Affine(q, scales, zeros, dtype, blocks=sizes),
)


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
        q: int8, uint8, int16, uint16, int32, float8_e4m3fn, float8_e5m2 or a `fnuz` type.
        scale: a number, or a one-element tensor of any float dtype.
        zero_point: a number, a one-element tensor of any integer or float dtype, or None.
        out_dtype: a float dtype. By default that of `out`, else float32.
        out: where to write the result. It must have the shape of `q` and not overlap an input.
    """
    return _PER_TENSOR.call(out, q, as_tensor(scale), as_tensor(zero_point), out_dtype)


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
    return _PER_CHANNEL.call(out, q, scales, zero_points, axis, out_dtype)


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
    return _PER_BLOCK.call(out, q, scales, zero_points, block_size, out_dtype)
