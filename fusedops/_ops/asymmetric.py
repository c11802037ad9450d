"""ONNX's DynamicQuantizeLinear per block: PyTorch finds the ranges, and our kernel quantizes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedops._core import dtypes
from fusedops._core.checks import BadArgument, check_dtype, check_tensor

from . import parameters

_NAME = "quantize_dynamic_asymmetric"
_library = torch.library.Library("fusedops", "FRAGMENT")
_library.define(
    f"{_NAME}(Tensor x, int[] block_size, bool signed=False) -> (Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)


def _blanks(x: Tensor, block_size: list[int], signed: bool = False) -> tuple[Tensor, ...]:
    try:
        check_tensor("x", x, dtypes.WIDE_FLOATS)
        counts = parameters.check_block_size("x", x, block_size)
    except BadArgument as error:
        raise RuntimeError(f"{_NAME}: {error}") from None
    dtype = torch.int8 if signed else torch.uint8
    parts = (x.shape, dtype), (counts, torch.float32), (counts, dtype)
    return tuple(x.new_empty(shape, dtype=part_dtype) for shape, part_dtype in parts)


def _per_block(x: Tensor, block_size: list[int], reduce: str) -> Tensor:
    for axis in reversed(range(x.dim())):
        block = min(block_size[axis], x.shape[axis])
        if block > 1:
            whole, rest = x.tensor_split([x.shape[axis] // block * block], axis)
            parts = [whole.unflatten(axis, (-1, block)), rest.unsqueeze(axis)]
            x = torch.cat([getattr(part, reduce)(axis + 1) for part in parts if part.numel()], axis)
    return x.float()


def _quantize(x: Tensor, block_size: list[int], signed: bool = False) -> tuple[Tensor, ...]:
    q, scales, zeros = _blanks(x := x.detach(), block_size, signed)
    if x.numel():
        lowest = _per_block(x, block_size, "amin").clamp(max=0)
        span = _per_block(x, block_size, "amax").clamp(min=0) - lowest
        steps = span / torch.full_like(span, 255)  # a GPU would multiply by 1 / number
        scales.copy_(torch.where(steps == 0, 1, steps))
        zeros.copy_((0 - lowest / scales).nan_to_num(0).clamp(0, 255).round() - 128 * signed)
        torch.ops.fusedops.quantize_per_block.out(x, scales, zeros, block_size, q.dtype, out=q)
    return q, scales, zeros


_library.impl(_NAME, _quantize, "CompositeExplicitAutograd")
_library.impl(_NAME, torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(f"fusedops::{_NAME}", _blanks, lib=_library)


def quantize_dynamic_asymmetric(
    x: Tensor, block_size: Sequence[int], dtype: torch.dtype = torch.uint8
) -> tuple[Tensor, Tensor, Tensor]:
    """Spreads each block's range, and zero, over 256 codes. Returns (q, scales, zero_points).

    The scales are float32, and 1 for a block of zeros. `dequantize_per_block` is the way back.

    Args:
        block_size: an entry per dimension of `x`. With `x.shape` this is ONNX's
            DynamicQuantizeLinear.
        dtype: uint8, or int8 for codes and zero points that are 128 lower.
    """
    try:
        check_dtype("dtype", dtype, (torch.uint8, torch.int8))
    except BadArgument as error:
        raise RuntimeError(f"{_NAME}: {error}") from None
    return torch.ops.fusedops.quantize_dynamic_asymmetric.default(
        x, block_size, dtype == torch.int8
    )
