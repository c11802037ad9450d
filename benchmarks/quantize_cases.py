"""The benchmarked quantize problems, and what each peer runs for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cases
import torch
from torch import Tensor

from fusedops._cli.workloads import Workload
from fusedops._core.samples import random_activations, random_int8, random_scales
from fusedops._ops.parameters import block_counts

ops = torch.ops.fusedops
FP8 = torch.float8_e4m3fn
WHOLE = 2**40


def _in_blocks(x: Tensor, block: list[int]) -> Tensor:
    return x.float().unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))


def _to(values: Tensor, dtype: torch.dtype) -> Tensor:
    return (values.clamp(-448, 448) if dtype == FP8 else values.clamp(-128, 127)).to(dtype)


def eager_static(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, block: list[int], dtype: torch.dtype
) -> Tensor:
    values = _in_blocks(x, block) / scales[:, None, :, None]
    if zero_points is not None:
        values = values.round() + zero_points[:, None, :, None]
    return _to(values, dtype).reshape(x.shape)


def eager_dynamic(x: Tensor, block: list[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values = _in_blocks(x, block)
    scales = values.abs().amax((1, 3), keepdim=True) / (448 if dtype == FP8 else 127)
    values = values / scales
    return _to(values if dtype == FP8 else values.round(), dtype).reshape(x.shape), scales


def static(shape: Sequence[int], device: str, block: Sequence[int], dtype: torch.dtype) -> Workload:
    """int8 with zero points, or FP8 without."""
    block = list(map(min, block, shape))
    counts = block_counts(shape, block)
    zero_points = None if dtype == FP8 else random_int8(counts, device) // 8
    args = (random_activations(shape, device), random_scales(counts, device), zero_points)
    return Workload(ops.quantize_per_block, (*args, block, dtype), eager_static)


def dynamic(
    shape: Sequence[int], device: str, block: Sequence[int], dtype: torch.dtype
) -> Workload:
    args = (random_activations(shape, device), list(map(min, block, shape)), dtype)
    return Workload(ops.quantize_dynamic, args, eager_dynamic)


CASES: dict[str, Callable[[Sequence[int], str], Workload]] = {
    f"{make.__name__}_{name}_{'fp8' if dtype == FP8 else 'int8'}": partial(
        make, block=block, dtype=dtype
    )
    for make in (static, dynamic)
    for name, block, dtypes in [
        ("tensor", (WHOLE, WHOLE), (torch.int8, FP8)),
        ("row", (1, WHOLE), (torch.int8, FP8)),
        ("column", (WHOLE, 1), (torch.int8,)),
        ("group_32", (1, 32), (torch.int8, FP8)),
        ("group_128", (1, 128), (torch.int8, FP8)),
        ("128x128", (128, 128), (FP8,)),
    ]
    for dtype in dtypes
}


def _comfy_kitchen(work: Workload) -> Callable[[], Any] | None:
    x, *_, block, dtype = work.args
    if work.eager is eager_dynamic and (block, dtype) == ([1, x.shape[1]], torch.int8):
        import comfy_kitchen

        return partial(comfy_kitchen.quantize_int8_rowwise, x)
    if work.eager is eager_static and (block, dtype) == (list(x.shape), FP8):
        import comfy_kitchen

        return partial(comfy_kitchen.quantize_per_tensor_fp8, x, work.args[1].reshape(()))
    return None


CONTENDERS = {
    **{name: cases.CONTENDERS[name] for name in ("fusedops", "eager", "compile")},
    "comfy_kitchen": _comfy_kitchen,
}
