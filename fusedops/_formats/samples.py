"""Random arguments whose result is about `shape`: rows are rounded up to whole blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops._core.samples import random_int8, random_scales
from fusedops._triton_kernels.facts.formats import BLOCKS
from fusedops._triton_kernels.facts.rows import up

from .names import in_words
from .weight import PackedWeight

Shape = tuple[int, int]
Arguments = tuple[Any, ...]
Maker = Callable[[Shape, str], PackedWeight]


def _bytes(device: str, *shape: int, low: int = 0, high: int = 256) -> Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8, device=device)


def _words(device: str, *shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)


def gguf(shape: Shape, device: str, qtype: str = "Q4_K") -> Arguments:
    block = BLOCKS[qtype]
    # With this bit clear in every byte, any float16 scale is finite and small.
    data = _bytes(device, shape[0], up(shape[1], block.elements), block.size) & 0xBF
    if "exponent" in block.fields:
        data[..., 0] = data[..., 0] % 8 + 120
    return data.flatten(1), qtype, torch.bfloat16


def bnb4(shape: Shape, device: str, nested: bool = True, is_fp4: bool = False) -> Arguments:
    count = shape[0] * shape[1]
    packed, code = _bytes(device, up(count, 2), 1), torch.linspace(-1, 1, 16, device=device)
    if is_fp4:
        code[0] = 0
    blocks = up(count, 64)
    absmax = _bytes(device, blocks) if nested else random_scales([blocks], device)
    sizes: tuple[list[int], ...] = ([up(blocks, 256)], [256], [])
    outer = [random_scales(size, device) if nested else None for size in sizes]
    return packed, absmax, code, 64, list(shape), *outer, torch.bfloat16


def mxfp4(shape: Shape, device: str) -> Arguments:
    rows, blocks = shape[0], up(shape[1], 32)
    scales = _bytes(device, rows, blocks, low=115, high=130)
    return _bytes(device, rows, blocks * 16), scales, torch.bfloat16


def nvfp4(shape: Shape, device: str) -> Arguments:
    rows, blocks = shape[0], up(shape[1], 16)
    scales = _bytes(device, rows, blocks, high=127)
    return _bytes(device, rows, blocks * 8), scales, random_scales([], device), torch.bfloat16


def gptq(shape: Shape, device: str, bits: int = 4, indexed: bool = False) -> Arguments:
    k, n = up(shape[0], 32) * 32, shape[1]
    groups = up(k, 128)
    scales, zeros = (
        random_scales([groups, n], device),
        _words(device, groups, up(n * bits, 32)),
    )
    g_idx = torch.randperm(k, dtype=torch.int32, device=device) // 128 if indexed else None
    return _words(device, k * bits // 32, n), scales.half(), zeros, g_idx, bits, 128, torch.bfloat16


def awq(shape: Shape, device: str) -> Arguments:
    k, words = shape[0], up(shape[1], 8)
    groups = up(k, 128)
    scales = random_scales([groups, words * 8], device).half()
    return _words(device, k, words), scales, _words(device, groups, words), 128, torch.bfloat16


def pack_quantized(shape: Shape, device: str, bits: int = 4) -> Arguments:
    n, k = shape
    groups = up(k, 128)
    scales, zeros = (
        random_scales([n, groups], device),
        _words(device, up(n * bits, 32), groups),
    )
    packed = _words(device, n, up(k * bits, 32))
    return packed, scales.bfloat16(), zeros, bits, 128, k, torch.bfloat16


def _mlx(shape: Shape, device: str, bits: int) -> PackedWeight:
    n, groups = shape[0], up(shape[1], 64)
    scales = random_scales([n, groups], device)
    biases = (0.5 - 2 ** (bits - 1)) * scales
    packed = _words(device, n, up(shape[1], 32) * bits)
    return PackedWeight.mlx(packed, scales.bfloat16(), biases.bfloat16(), bits, 64)


def _affine(shape: Shape, device: str, dtype: torch.dtype, block: list[int]) -> PackedWeight:
    q = random_int8(shape, device).to(dtype)
    counts = [up(size, step) for size, step in zip(shape, block, strict=True)]
    return PackedWeight.affine(q, random_scales(counts, device), None, block)


def _maker(build: Any, arguments: Any, transposed: bool = False, **options: Any) -> Maker:
    def make(shape: Shape, device: str) -> PackedWeight:
        return build(*arguments(shape[::-1] if transposed else shape, device, **options)[:-1])

    return make


# By the names of `fusedops.formats()`, and some more: a weight of about N x K on a device.
WEIGHTS: dict[str, Maker] = {
    **{name: _maker(PackedWeight.gguf, gguf, qtype=name) for name in BLOCKS},
    "nf4": _maker(PackedWeight.bnb4, bnb4),
    "fp4": _maker(PackedWeight.bnb4, bnb4, nested=False, is_fp4=True),
    "mxfp4": _maker(PackedWeight.mxfp4, mxfp4),
    "nvfp4": _maker(PackedWeight.nvfp4, nvfp4),
    **{f"gptq{bits}": _maker(PackedWeight.gptq, gptq, True, bits=bits) for bits in (2, 3, 4, 8)},
    "gptq4_g_idx": _maker(PackedWeight.gptq, gptq, True, indexed=True),
    "awq": _maker(PackedWeight.awq, awq, True),
    **{
        in_words(bits): _maker(PackedWeight.pack_quantized, pack_quantized, bits=bits)
        for bits in range(1, 9)
    },
    **{f"mlx{bits}": functools.partial(_mlx, bits=bits) for bits in (4, 6)},
    "int8": lambda shape, device: _affine(shape, device, torch.int8, [1, max(shape[1], 1)]),
    "fp8": lambda shape, device: _affine(shape, device, torch.float8_e4m3fn, [128, 128]),
}
