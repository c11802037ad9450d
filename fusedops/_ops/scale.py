"""scale_mul and scale_mul_tensor."""

from __future__ import annotations

from itertools import zip_longest

import torch
from torch import Tensor

from fusedops._core import dtypes, symbolic
from fusedops._core.affine import Affine
from fusedops._core.checks import (
    BadArgument,
    Result,
    check_device,
    check_dtype,
    check_tensor,
    is_host_scalar,
)
from fusedops._core.samples import random_scales

from .registry import AFFINE_TRAITS, Op, register


def _result_dtype(x: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is None:
        return x.dtype if x.dtype in dtypes.WIDE_FLOATS else torch.float32
    check_dtype("out_dtype", out_dtype, dtypes.RESULTS)
    return out_dtype


def _check_number(x: Tensor, scale: float, out_dtype: torch.dtype | None) -> Result:
    check_tensor("x", x, dtypes.REAL)
    return Result(x.shape, _result_dtype(x, out_dtype), (x,))


def _check_tensor(x: Tensor, scale: Tensor, out_dtype: torch.dtype | None) -> Result:
    check_tensor("x", x, dtypes.REAL)
    check_tensor("scale", scale, dtypes.SCALES)
    if not is_host_scalar(scale):
        check_device("scale", scale, "x", x)
    shape: list[int] = []
    for size, other in zip_longest(reversed(x.shape), reversed(scale.shape), fillvalue=1):
        shape.insert(0, symbolic.broadcast(size, other))
        if shape[0] is None:
            raise BadArgument(
                f"scale has shape {list(scale.shape)}, which does not broadcast with x "
                f"(shape {list(x.shape)})"
            )
    return Result(shape, _result_dtype(x, out_dtype), (x, scale))


def _affine(x: Tensor, scale: Tensor | float, out_dtype: torch.dtype) -> Affine:
    return Affine(x, scale, None, out_dtype)


register(
    Op(
        "scale_mul",
        "Tensor x, float scale, ScalarType? out_dtype=None",
        _check_number,
        lambda shape, device: (torch.randn(shape, device=device), 3.0),
        affine=_affine,
        gradient="affine",
        with_tensor_scale="scale_mul_tensor",
        **AFFINE_TRAITS,
    )
)
register(
    Op(
        "scale_mul_tensor",
        "Tensor x, Tensor scale, ScalarType? out_dtype=None",
        _check_tensor,
        lambda shape, device: (
            torch.randn(shape, dtype=torch.bfloat16, device=device),
            random_scales(shape[1:], device),
        ),
        affine=_affine,
        gradient="affine",
        **AFFINE_TRAITS,
    )
)
_ops = torch.ops.fusedops
_is_compiling = torch.compiler.is_compiling


def scale_mul(
    x: Tensor,
    scale: float | Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`x * scale`, computed in float32 (float64 if `x` or the result is) and rounded once.

    Args:
        x: a tensor of any real dtype.
        scale: a number, which is never narrowed to 16 bits. A tensor goes to `scale_mul_tensor`.
        out_dtype: a float dtype. By default that of `out`, else that of a 16-, 32- or 64-bit float
            `x`, else float32.
        out: where to write the result. It must have its shape and not overlap an input.
    """
    if isinstance(scale, Tensor):
        return scale_mul_tensor(x, scale, out_dtype, out=out)
    if _is_compiling() and symbolic.varies(scale):  # the op's schema would fix its value
        return scale_mul_tensor(x, symbolic.on_host(scale), out_dtype, out=out)
    if out is None:
        return _ops.scale_mul.default(x, scale, out_dtype)
    return _ops.scale_mul.out(x, scale, out_dtype, out=out)


def scale_mul_tensor(
    x: Tensor, scale: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`scale_mul` with a tensor of any float dtype as the scale. The two broadcast."""
    if out is None:
        return _ops.scale_mul_tensor.default(x, scale, out_dtype)
    return _ops.scale_mul_tensor.out(x, scale, out_dtype, out=out)
