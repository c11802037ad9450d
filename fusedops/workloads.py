"""The reference workloads, each beside the eager code that it replaces. For demo and benchmarks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .ops.samples import random_int8, random_scales


@dataclass(frozen=True)
class Workload:
    """`op(*args)` and `eager(*args)` give the same bits."""

    op: Any
    args: tuple[Any, ...]
    eager: Callable[..., Tensor]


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
