"""Quantization per tensor, per channel and per block, with given scales or its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._core import dtypes
from fusedops._core.affine import Affine
from fusedops._core.checks import BadArgument, Result, check_dtype, check_tensor
from fusedops._core.samples import random_activations, random_int8, random_scales
from fusedops._core.symbolic import as_tensor

from . import parameters
from .registry import AFFINE_TRAITS, Op, register

_TARGET = "ScalarType dtype, int? quant_min=None, int? quant_max=None"


def limits_of(dtype: torch.dtype, quant_min: int | None, quant_max: int | None) -> tuple[int, int]:
    whole = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return (
        int(whole.min) if quant_min is None else quant_min,
        int(whole.max) if quant_max is None else quant_max,
    )


def _check_target(
    dtype: torch.dtype, quant_min: int | None, quant_max: int | None, dynamic: bool = False
) -> None:
    check_dtype("dtype", dtype, dtypes.SYMMETRIC_TARGETS if dynamic else dtypes.TARGETS)
    least, most = limits_of(dtype, None, None)
    lowest, highest = limits_of(dtype, quant_min, quant_max)
    spans_zero = dynamic or dtype.is_floating_point
    is_ordered = lowest < 0 < highest if spans_zero else lowest <= highest
    if lowest < least or highest > most or not is_ordered:
        raise BadArgument(
            f"quant_min is {lowest} and quant_max is {highest}, but {dtypes.name_of(dtype)} needs "
            f"{least} <= quant_min {'< 0 <' if spans_zero else '<='} quant_max <= {most}"
        )


def _static(name: str, arguments: str, check: Callable[..., None], sample: Any, where: str) -> Op:
    """`where` is the field of Affine that the argument after the zero points fills, if any."""

    def check_all(x: Tensor, *rest: Any) -> Result:
        check_tensor("x", x, dtypes.WIDE_FLOATS)
        check("x", x, *rest[:-3])
        _check_target(*rest[-3:])
        return Result(x.shape, rest[-3], (x,))

    def as_affine(x: Any, scales: Any, zeros: Any, *rest: Any) -> Affine:
        placing = {where: rest[0]} if where else {}
        return Affine(x, scales, zeros, rest[-3], limits=limits_of(*rest[-3:]), **placing)

    return Op(
        name,
        f"Tensor x, {arguments}, {_TARGET}",
        check_all,
        sample,
        affine=as_affine,
        **AFFINE_TRAITS,
    )


def _sample(shape: Sequence[int], counts: Sequence[int], device: str) -> tuple[Tensor, ...]:
    zero_points = random_int8(counts, device) // 8
    return random_activations(shape, device), random_scales(counts, device), zero_points


def _check_dynamic(x: Tensor, block_size: list[int], *target: Any) -> Result:
    check_tensor("x", x, dtypes.WIDE_FLOATS)
    counts = parameters.check_block_size("x", x, block_size)
    _check_target(target[0], target[1], target[2], dynamic=True)
    return Result(x.shape, target[0], (x,), others=(Result(counts, torch.float32, ()),))


def _dynamic_reference(
    x: Tensor, block_size: list[int], dtype: torch.dtype, *bounds: Any
) -> tuple[Tensor, Tensor]:
    limits, sizes = limits_of(dtype, *bounds), x.float().abs()
    blocks = [min(block, max(size, 1)) for size, block in zip(x.shape, block_size, strict=True)]
    for axis, block in enumerate(blocks):
        padding = [0, 0] * (x.dim() - 1 - axis) + [0, -x.shape[axis] % block]
        sizes = torch.constant_pad_nd(sizes, padding)
        sizes = sizes.unflatten(axis, (sizes.shape[axis] // block, block)).amax(axis + 1)
    scales = sizes / torch.full_like(sizes, limits[1])  # a GPU would multiply by 1 / number
    scales = torch.where(scales == 0, 1.0, scales)
    return Affine(x, scales, None, dtype, blocks=blocks, limits=limits).reference(x.shape), scales


for _op in (
    _static(
        "quantize_per_tensor",
        "Tensor scale, Tensor? zero_point",
        parameters.check_per_tensor,
        lambda shape, device: (*_sample(shape, (), device), torch.int8),
        "",
    ),
    _static(
        "quantize_per_channel",
        "Tensor scales, Tensor? zero_points, int axis",
        parameters.check_per_channel,
        lambda shape, device: (*_sample(shape, shape[:1], device), 0, torch.int8),
        "axis",
    ),
    _static(
        "quantize_per_block",
        "Tensor scales, Tensor? zero_points, int[] block_size",
        parameters.check_per_block,
        lambda shape, device: (
            *_sample(shape, parameters.block_counts(shape, [1, 32]), device),
            [1, 32],
            torch.int8,
        ),
        "blocks",
    ),
    Op(
        "quantize_dynamic",
        f"Tensor x, int[] block_size, {_TARGET}",
        _check_dynamic,
        lambda shape, device: (random_activations(shape, device), [1, 128], torch.int8),
        reference=_dynamic_reference,
        outs=("out", "out_scales"),
        batching="blocks",
        sharding="blocks",
        lowering="reduction",
    ),
):
    register(_op)
_ops = torch.ops.fusedops


def quantize_per_tensor(
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float | None,
    dtype: torch.dtype,
    quant_min: int | None = None,
    quant_max: int | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """ONNX's QuantizeLinear: `clamp(round_half_even(x / scale) + zero_point)`, in float32.

    Args:
        x: float16, bfloat16, float32 or float64.
        scale: a number, or a one-element tensor of any float dtype.
        zero_point: a number, a one-element tensor of any integer or float dtype, or None.
        dtype: int8, uint8, int16, uint16, float8_e4m3fn or float8_e5m2. For FP8 the quotient is
            rounded to that dtype, not to an integer.
        quant_min: with `quant_max`, narrows the range of `dtype`, such as to -8 and 7 for 4 bits.
        out: where to write the result. It must have the shape of `x` and not overlap an input.
    """
    args = (x, as_tensor(scale), as_tensor(zero_point), dtype, quant_min, quant_max)
    if out is None:
        return _ops.quantize_per_tensor.default(*args)
    return _ops.quantize_per_tensor.out(*args, out=out)


def quantize_per_channel(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    axis: int,
    dtype: torch.dtype,
    quant_min: int | None = None,
    quant_max: int | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`quantize_per_tensor` with a scale and a zero point for each index along `axis`.

    `scales` and `zero_points` are vectors, and may carry dimensions of size 1, such as `[N, 1]`.
    """
    args = (x, scales, zero_points, axis, dtype, quant_min, quant_max)
    if out is None:
        return _ops.quantize_per_channel.default(*args)
    return _ops.quantize_per_channel.out(*args, out=out)


def quantize_per_block(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    block_size: Sequence[int],
    dtype: torch.dtype,
    quant_min: int | None = None,
    quant_max: int | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`quantize_per_tensor` with a scale and a zero point for each block.

    `block_size` has an entry per dimension of `x`. `scales` and `zero_points` have the shape
    `ceil(x.shape / block_size)`, so the last block may be ragged.
    """
    args = (x, scales, zero_points, block_size, dtype, quant_min, quant_max)
    if out is None:
        return _ops.quantize_per_block.default(*args)
    return _ops.quantize_per_block.out(*args, out=out)


def quantize_dynamic(
    x: Tensor,
    block_size: Sequence[int],
    dtype: torch.dtype,
    quant_min: int | None = None,
    quant_max: int | None = None,
    *,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Finds each block's scale, `absmax / quant_max`, and quantizes with it. Returns (q, scales).

    The scales are float32, and 1 for a block of zeros. `dequantize_per_block` is the way back.

    Args:
        block_size: an entry per dimension of `x`. For a matrix, `[1, x.shape[1]]` is per token and
            `x.shape` per tensor.
        dtype: int8, float8_e4m3fn or float8_e5m2.
        quant_max: by default the largest value of `dtype`.
        out: the pair to write to. Both may have any strides.
    """
    if out is None:
        return _ops.quantize_dynamic.default(x, block_size, dtype, quant_min, quant_max)
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise TypeError("quantize_dynamic: out must be a pair of tensors, (q, scales)")
    args = (x, block_size, dtype, quant_min, quant_max)
    return _ops.quantize_dynamic.out(*args, out=out[0], out_scales=out[1])
