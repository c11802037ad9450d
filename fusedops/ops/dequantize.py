"""Affine dequantization per tensor, per channel and per block."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import dtypes
from ..affine import Affine
from ..checks import BadArgument, Result, check_device, check_dtype, check_tensor, is_host_scalar
from ..registry import Op, register
from .samples import random_int8, random_scales


def _check_operands(
    q: Tensor, scales: Tensor, zero_points: Tensor | None, *, single: bool = False
) -> dict[str, Tensor]:
    """Checks dtypes and devices, and returns the parameters by name."""
    check_tensor("q", q, dtypes.QUANTIZED)
    plural = "" if single else "s"
    parameters = {f"scale{plural}": scales}
    if zero_points is not None:
        parameters[f"zero_point{plural}"] = zero_points
    allowed = (dtypes.SCALES, dtypes.ZERO_POINTS)
    for (name, tensor), choices in zip(parameters.items(), allowed, strict=False):
        check_tensor(name, tensor, choices)
        if not (single and is_host_scalar(tensor)):
            check_device(name, tensor, "q", q)
    return parameters


def _result(q: Tensor, out_dtype: torch.dtype | None) -> Result:
    dtype = torch.float32 if out_dtype is None else out_dtype
    check_dtype("out_dtype", dtype, dtypes.RESULTS)
    return Result(q.shape, dtype, (q,))


def _check_per_tensor(
    q: Tensor, scale: Tensor, zero_point: Tensor | None, out_dtype: torch.dtype | None
) -> Result:
    for name, tensor in _check_operands(q, scale, zero_point, single=True).items():
        if tensor.numel() != 1:
            raise BadArgument(f"{name} must have one element, but has shape {list(tensor.shape)}")
    return _result(q, out_dtype)


def _check_per_channel(
    q: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, out_dtype: torch.dtype | None
) -> Result:
    parameters = _check_operands(q, scales, zero_points)
    shape = list(q.shape)
    if not -q.dim() <= axis < q.dim():
        raise BadArgument(f"axis {axis} is out of range for q (shape {shape})")
    axis %= q.dim()
    for name, tensor in parameters.items():
        if tensor.dim() > 1 and sum(bool(size != 1) for size in tensor.shape) > 1:
            raise BadArgument(
                f"{name} must be a vector, apart from dimensions of size 1, but has shape "
                f"{list(tensor.shape)}"
            )
        if (count := tensor.numel()) != shape[axis]:
            hint = f"; did you mean axis={shape.index(count)}?" if count in shape else ""
            raise BadArgument(
                f"{name} has {count} elements, but q has {shape[axis]} along axis {axis} "
                f"(shape {shape}){hint}"
            )
    return _result(q, out_dtype)


def _block_counts(shape: Sequence[int], block_size: Sequence[int]) -> list[int]:
    return [(size + block - 1) // block for size, block in zip(shape, block_size, strict=True)]


def _check_per_block(
    q: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    block_size: list[int],
    out_dtype: torch.dtype | None,
) -> Result:
    parameters = _check_operands(q, scales, zero_points)
    shape = list(q.shape)
    if len(block_size) != q.dim() or any(block < 1 for block in block_size):
        raise BadArgument(
            f"block_size is {block_size}, but needs one positive entry per dimension of q "
            f"(shape {shape})"
        )
    counts = _block_counts(shape, block_size)
    for name, tensor in parameters.items():
        if list(tensor.shape) != counts:
            raise BadArgument(
                f"{name} has shape {list(tensor.shape)}, but q (shape {shape}) in blocks of "
                f"{block_size} needs {counts}"
            )
    return _result(q, out_dtype)


def _sample(
    shape: Sequence[int], parameters: Sequence[int], device: str
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        random_int8(shape, device),
        random_scales(parameters, device),
        random_int8(parameters, device),
    )


register(
    Op(
        "dequantize_per_tensor",
        "Tensor q, Tensor scale, Tensor? zero_point=None, ScalarType? out_dtype=None",
        _check_per_tensor,
        lambda shape, device: (*_sample(shape, (), device), torch.float16),
        affine=Affine,
    )
)
register(
    Op(
        "dequantize_per_channel",
        "Tensor q, Tensor scales, Tensor? zero_points, int axis, ScalarType? out_dtype=None",
        _check_per_channel,
        lambda shape, device: (*_sample(shape, shape[:1], device), 0, torch.float16),
        affine=lambda q, scales, zeros, axis, dtype: Affine(q, scales, zeros, dtype, axis=axis),
    )
)
register(
    Op(
        "dequantize_per_block",
        "Tensor q, Tensor scales, Tensor? zero_points, int[] block_size, "
        "ScalarType? out_dtype=None",
        _check_per_block,
        lambda shape, device: (
            *_sample(shape, _block_counts(shape, [1, 32]), device),
            [1, 32],
            torch.bfloat16,
        ),
        affine=lambda q, scales, zeros, sizes, dtype: Affine(q, scales, zeros, dtype, blocks=sizes),
    )
)
_ops = torch.ops.fusedops


def _as_tensor(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor) or hasattr(value, "__torch_function__"):  # as in a fused function
        return value  # type: ignore[return-value]
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")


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
    scale = _as_tensor(scale)
    zero_point = None if zero_point is None else _as_tensor(zero_point)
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
