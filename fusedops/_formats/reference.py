"""Each family of formats in plain PyTorch. A function gives float32, `[..., N, K]`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedops._core.affine import Affine
from fusedops._core.dtypes import round_once
from fusedops._triton_kernels.facts.codes import Flag
from fusedops._triton_kernels.facts.formats import CODES, SCALES, TABLE, ZEROS
from fusedops._triton_kernels.facts.rows import up

from .checking import Checked
from .gguf_reference import gguf

_FAMILIES: dict[str, Any] = {"gguf": gguf}


def _family(function: Any) -> Any:
    _FAMILIES[function.__name__] = function
    return function


def dequantize(w: Checked, dtype: torch.dtype) -> Tensor:
    if not w.row.cells:  # as dequantize_per_block, it computes in float64 for that result
        return _affine(w, dtype)
    return round_once(_FAMILIES[w.row.family](w).reshape(w.shape), dtype)


def _affine(w: Any, dtype: torch.dtype) -> Tensor:
    blocks = [1] * len(w.stack) + [w.row_group, w.group]
    q, scales, zeros, *_ = w.tensors
    return Affine(q, scales, zeros, dtype, blocks=blocks).reference(w.shape)


def _count(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def _nibbles(packed: Tensor, high_first: bool = False) -> Tensor:
    pair = [packed & 15, packed >> 4]
    return torch.stack(pair[::-1] if high_first else pair, -1).flatten(-2).int()


def _e2m1(codes: Tensor) -> Tensor:
    size = codes & 7
    value = torch.where(size < 2, size, (2 + (size & 1)) << (size >> 1) >> 1).float() / 2
    return torch.where(codes >= 8, -value, value)


def _fields(words: Tensor, bits: int, places: Tensor) -> Tensor:
    """Of a stream along the last axis, low bits first."""
    start = places * bits
    first, last = (words[..., at // 32].long() for at in (start, start + bits - 1))
    return ((first & 0xFFFFFFFF | last << 32) >> start % 32).int() & (2**bits - 1)


def block_scales(w: Checked) -> Tensor:
    """bitsandbytes' absmax as floats."""
    _, absmax, offset, _, outer, table = w.tensors
    if outer is None:
        return absmax.flatten()
    outer = outer.flatten()[_count(w.groups, absmax) // 256]
    return table.flatten()[absmax.flatten().int()] * outer + offset.float().reshape(())


def flat_bytes(packed: Tensor) -> Tensor:
    return packed.flatten().as_strided([packed.numel()], [1]).view(torch.uint8)


@_family
def bnb4(w: Checked) -> Tensor:
    packed, _, _, code, *_ = w.tensors
    values = code.flatten()[_nibbles(flat_bytes(packed), high_first=True)[: w.count]]
    return values * block_scales(w).float()[_count(w.count, packed) // w.group]


@_family
def mxfp4(w: Checked) -> Tensor:
    packed, scales, *_ = w.tensors
    codes = _nibbles(packed.flatten(-2) if w.in_blocks else packed)
    return _e2m1(codes) * scales.view(torch.float8_e8m0fnu).float().repeat_interleave(32, -1)


def unswizzled(w: Checked) -> Tensor:
    """NVFP4's scales as bytes, `[..., N, K / 16]`."""
    scales = w.tensors[SCALES].view(torch.uint8)
    if not w.flags & Flag.SWIZZLED:
        return scales
    down, across = up(w.N, 128), up(w.groups, 4)
    tiles = scales.reshape(*w.stack, down, across, 32, 4, 4).transpose(-4, -2)
    return tiles.reshape(*w.stack, down * 128, across * 4)[..., : w.N, : w.groups]


@_family
def nvfp4(w: Checked) -> Tensor:
    packed, _, _, _, outer, _ = w.tensors
    factors = unswizzled(w).view(torch.float8_e4m3fn).float()
    if outer is not None:
        outer = outer.float().reshape([*w.stack, 1, 1] if outer.numel() > 1 else [])
        if outer.device != factors.device:  # a GPU would multiply by a host scalar's reciprocal
            outer = factors.new_full((), outer.item())
        factors = factors / outer if w.flags & Flag.DIVIDE else factors * outer
    codes = _nibbles(packed, bool(w.flags & Flag.HIGH_FIRST))
    return _e2m1(codes) * factors.repeat_interleave(16, -1).reshape(codes.shape)


def _scaled(w: Checked, codes: Tensor, row_places: Tensor) -> Tensor:
    """Integer codes, less their group's zero and times its scale."""
    g_idx = w.tensors[TABLE]
    groups = _count(w.K, codes) // w.group if g_idx is None else g_idx.long().clamp(0, w.groups - 1)
    groups = groups[..., None, :].expand(codes.shape)
    zeros: Tensor | int = 2 ** (w.bits - 1)
    if w.has(ZEROS):
        stored = _fields(w.matrix(ZEROS).mT, w.bits, row_places).mT
        zeros = ((stored + bool(w.flags & Flag.ZERO_PLUS_ONE)) % 2**w.bits).gather(-1, groups)
    return (codes - zeros).float() * w.matrix(SCALES).float().gather(-1, groups)


@_family
def stream(w: Checked) -> Tensor:
    words = w.matrix(CODES)
    return _scaled(w, _fields(words, w.bits, _count(w.K, words)), _count(w.N, words))


@_family
def mlx(w: Checked) -> Tensor:
    words = w.matrix(CODES)
    columns = _count(w.K, words)
    scales, biases = (w.matrix(slot).float()[..., columns // w.group] for slot in (SCALES, ZEROS))
    return _fields(words, w.bits, columns) * scales + biases


@_family
def awq(w: Checked) -> Tensor:
    rows = _count(w.N, w.tensors[CODES])
    places = rows // 8 * 8 + rows % 8 // 2 + rows % 2 * 4  # the even ones of eight come first
    return _scaled(w, _fields(w.tensors[CODES], 4, places).mT, places)
