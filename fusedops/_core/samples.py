"""Random inputs for the registry's sample arguments, the demo and the benchmarks."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def random_int8(shape: Sequence[int], device: str) -> torch.Tensor:
    return torch.randint(-128, 128, tuple(shape), dtype=torch.int8, device=device)


def random_scales(shape: Sequence[int], device: str) -> torch.Tensor:
    return torch.rand(tuple(shape), device=device) / 16 + 1 / 1024


def random_activations(shape: Sequence[int], device: str) -> torch.Tensor:
    return torch.randn(tuple(shape), dtype=torch.bfloat16, device=device)
