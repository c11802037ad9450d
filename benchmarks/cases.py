"""The benchmarked problems, and what each peer runs for them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops._cli import workloads
from fusedops._cli.workloads import Workload
from fusedops._core.samples import random_int8, random_scales
from fusedops._ops.parameters import block_counts

ops = torch.ops.fusedops


def blocked(shape: Sequence[int], device: str, block: Sequence[int], fp8: bool) -> Workload:
    """int8 with zero points, or FP8 without, to bfloat16."""
    counts = block_counts(shape, block)
    q = random_int8(shape, device)
    zero_points = None if fp8 else random_int8(counts, device)
    q = q.to(torch.float8_e4m3fn) if fp8 else q
    args = (q, random_scales(counts, device), zero_points, list(block), torch.bfloat16)
    return Workload(ops.dequantize_per_block, args, eager_blocked)


def eager_blocked(
    q: Tensor, scales: Tensor, zero_points: Tensor | None, block: list[int], dtype: torch.dtype
) -> Tensor:
    (rows, columns), (height, width) = q.shape, block
    whole = rows % height == 0 and columns % width == 0

    def spread(values: Tensor) -> Tensor:
        if whole:
            return values[:, None, :, None]
        return values.repeat_interleave(height, 0)[:rows].repeat_interleave(width, 1)[:, :columns]

    values = q.float().unflatten(1, (-1, width)).unflatten(0, (-1, height)) if whole else q.float()
    if zero_points is not None:
        values = values - spread(zero_points)
    return (values * spread(scales)).to(dtype).reshape(q.shape)


def transposed(work: Workload) -> Workload:
    """The same values, with the first argument's axes swapped in memory."""
    first, *rest = work.args
    return dataclasses.replace(work, args=(first.T.contiguous().T, *rest))


LARGE: dict[str, Callable[[Sequence[int], str], Workload]] = {
    "scale": workloads.scale,
    "chain_1_2": workloads.chain,
    "chain_3_7": partial(workloads.chain, divisors=(3, 7)),
    "first_axis": partial(workloads.dequantize, axis=0),
    "last_axis": partial(workloads.dequantize, axis=1),
    "group_128": partial(blocked, block=(1, 128), fp8=False),
    "fp8_128x128": partial(blocked, block=(128, 128), fp8=True),
}
LAYOUTS = ("dense", "transposed", "odd")

SMALL: dict[str, Callable[[str], Workload]] = {
    "scale": partial(workloads.scale, (2048, 1024)),
    "chain": partial(workloads.chain, (512, 256)),
    "first_axis": partial(workloads.dequantize, (512, 1024), axis=0),
    "last_axis": partial(workloads.dequantize, (16, 32, 1024), axis=2),
}


def large_shape(device: str) -> tuple[int, int]:
    return (14336, 8192) if device == "cuda" else (4096, 8192)


def large(name: str, layout: str, device: str) -> Workload:
    shape = [size - (layout == "odd") for size in large_shape(device)]
    work = LARGE[name](shape, device)
    return transposed(work) if layout == "transposed" else work


def whole_blocks(work: Workload) -> list[int] | None:
    """The blocks of a dequantize workload, if they are whole: peers have no ragged ones."""
    if work.op not in (ops.dequantize_per_channel, ops.dequantize_per_block):
        return None
    q, where = work.args[0], work.args[3]
    if isinstance(where, int):
        return [1 if axis == where else size for axis, size in enumerate(q.shape)]
    return None if any(size % step for size, step in zip(q.shape, where, strict=True)) else where


def _quantized_decomposed(work: Workload) -> Callable[[], Any] | None:
    import torch.ao.quantization.fx._decomposed

    if whole_blocks(work) is None or work.args[0].dtype != torch.int8:
        return None
    q, scales, zero_points, where, dtype = work.args
    zero_points = zero_points.int()  # it subtracts in the operands' dtype, and int8 would wrap
    peer = torch.ops.quantized_decomposed
    if isinstance(where, int):
        leading = (q, scales, zero_points, where, -128, 127, q.dtype)
        return partial(peer.dequantize_per_channel, *leading, out_dtype=dtype)
    leading = (q, scales, zero_points, -128, 127, q.dtype)
    return partial(peer.dequantize_per_channel_group, *leading, where[1], dtype)


def _torchao(work: Workload) -> Callable[[], Any] | None:
    from torchao.quantization import quant_primitives

    if (block := whole_blocks(work)) is None:
        return None
    q, scales, zero_points, _, dtype = work.args
    if q.dtype != torch.int8:
        return partial(quant_primitives._dequantize_affine_float8, q, scales, dtype)
    if not q.is_contiguous():
        return None
    leading = (q, tuple(block), scales, zero_points, q.dtype)
    return partial(quant_primitives.dequantize_affine, *leading, output_dtype=dtype)


def _compiled(work: Workload) -> Callable[[], Any]:
    torch.compiler.reset()
    return partial(torch.compile(work.eager, dynamic=False), *work.args)


# Each gives the call to time, or None if it cannot do the workload.
CONTENDERS: dict[str, Callable[[Workload], Callable[[], Any] | None]] = {
    "fusedops": lambda work: partial(work.op, *work.args),
    "fusedops_out": lambda work: partial(work.op.out, *work.args, out=work.op(*work.args)),
    "eager": lambda work: partial(work.eager, *work.args),
    "compile": _compiled,
    "quantized_decomposed": _quantized_decomposed,
    "torchao": _torchao,
}
