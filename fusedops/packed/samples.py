"""Random arguments whose result is about `shape`: rows are rounded up to whole blocks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedops.triton_kernels.formats import GGUF_BLOCKS

from ..ops.samples import random_scales
from .checks import ceil_div

Shape = tuple[int, int]
Arguments = tuple[Any, ...]


def _bytes(device: str, *shape: int, low: int = 0, high: int = 256) -> Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8, device=device)


def _words(device: str, *shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)


def gguf(shape: Shape, device: str, qtype: str = "Q4_K") -> Arguments:
    elements, size = GGUF_BLOCKS[qtype]
    # With this bit clear in every byte, any scale is finite and small.
    return (
        _bytes(device, shape[0], ceil_div(shape[1], elements) * size) & 0xBF,
        qtype,
        torch.bfloat16,
    )


def bnb4(shape: Shape, device: str, nested: bool = True) -> Arguments:
    count = shape[0] * shape[1]
    packed, code = _bytes(device, ceil_div(count, 2), 1), torch.linspace(-1, 1, 16, device=device)
    blocks = ceil_div(count, 64)
    absmax = _bytes(device, blocks) if nested else random_scales([blocks], device)
    sizes: tuple[list[int], ...] = ([ceil_div(blocks, 256)], [256], [])
    outer = [random_scales(size, device) if nested else None for size in sizes]
    return packed, absmax, code, 64, list(shape), *outer, torch.bfloat16


def mxfp4(shape: Shape, device: str) -> Arguments:
    rows, blocks = shape[0], ceil_div(shape[1], 32)
    scales = _bytes(device, rows, blocks, low=115, high=130)
    return _bytes(device, rows, blocks * 16), scales, torch.bfloat16


def nvfp4(shape: Shape, device: str) -> Arguments:
    rows, blocks = shape[0], ceil_div(shape[1], 16)
    scales = _bytes(device, rows, blocks, high=127)
    return _bytes(device, rows, blocks * 8), scales, random_scales([], device), torch.bfloat16


def gptq(shape: Shape, device: str, bits: int = 4, indexed: bool = False) -> Arguments:
    k, n = ceil_div(shape[0], 32) * 32, shape[1]
    groups = ceil_div(k, 128)
    scales, zeros = (
        random_scales([groups, n], device),
        _words(device, groups, ceil_div(n * bits, 32)),
    )
    g_idx = torch.randperm(k, dtype=torch.int32, device=device) // 128 if indexed else None
    return _words(device, k * bits // 32, n), scales.half(), zeros, g_idx, bits, 128, torch.bfloat16


def awq(shape: Shape, device: str) -> Arguments:
    k, words = shape[0], ceil_div(shape[1], 8)
    groups = ceil_div(k, 128)
    scales = random_scales([groups, words * 8], device).half()
    return _words(device, k, words), scales, _words(device, groups, words), 128, torch.bfloat16


def pack_quantized(shape: Shape, device: str, bits: int = 4) -> Arguments:
    n, k = shape
    groups = ceil_div(k, 128)
    scales, zeros = (
        random_scales([n, groups], device),
        _words(device, ceil_div(n * bits, 32), groups),
    )
    packed = _words(device, n, ceil_div(k * bits, 32))
    return packed, scales.bfloat16(), zeros, bits, 128, k, torch.bfloat16
