"""The reference workloads, each beside the eager code that it replaces. For demo and benchmarks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedops._core.samples import random_int8, random_scales
from fusedops._ops.registry import as_tuple
from fusedops.fuser._function import fuse


@dataclass(frozen=True)
class Workload:
    """`op(*args)` and `eager(*args)` give the same bits."""

    op: Any
    args: tuple[Any, ...]
    eager: Callable[..., Any]


def same_bits(first: Tensor | Sequence[Tensor], second: Tensor | Sequence[Tensor]) -> bool:
    return all(
        torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
        for a, b in zip(as_tuple(first), as_tuple(second), strict=True)
    )


def scale(shape: Sequence[int], device: str) -> Workload:
    def eager(x: Tensor, factor: float) -> Tensor:
        return x * factor

    return Workload(torch.ops.fusedops.scale_mul, (torch.randn(shape, device=device), 3.0), eager)


def chain(shape: Sequence[int], device: str, divisors: Sequence[int] = (1, 2)) -> Workload:
    first, second = divisors

    def eager(x: Tensor, *_: object) -> Tensor:
        return ((x // first).to(torch.int16) // second).to(torch.uint8)

    args = (random_int8(shape, device), [first, second], ["int16", "uint8"])
    return Workload(torch.ops.fusedops.cast_floordiv, args, eager)


def dequantize(shape: Sequence[int], device: str, axis: int) -> Workload:
    def eager(q: Tensor, scales: Tensor, zero_points: Tensor, *_: object) -> Tensor:
        return ((q.transpose(-1, axis).half() - zero_points) * scales.half()).transpose(-1, axis)

    # Eager narrows the scales to float16 and we do not, so they start as values that fit it.
    scales = random_scales([shape[axis]], device).half().float()
    zero_points = random_int8([shape[axis]], device)
    args = (random_int8(shape, device), scales, zero_points, axis, torch.float16)
    return Workload(torch.ops.fusedops.dequantize_per_channel, args, eager)


def graph(shape: Sequence[int], device: str) -> Workload:
    def eager(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        m = (a.abs().abs().abs() * b).expand(1, *c.shape[1:])
        return m + c, m.contiguous()

    a, b = (torch.randn(1, *shape[1:-1], 1, device=device) for _ in range(2))
    return Workload(fuse(eager), (a, b, torch.randn(shape, device=device)), eager)


def large_graph_shape(device: str) -> tuple[int, ...]:
    return (6, 2048, 4096, 2) if device == "cuda" else (6, 1024, 2048, 2)
