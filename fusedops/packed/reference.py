"""The formats whose scales lie in other tensors, in plain PyTorch. Each gives float32."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .checks import ceil_div, is_in_blocks


def _count(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def _nibbles(packed: Tensor, high_first: bool = False) -> Tensor:
    pair = [packed & 15, packed >> 4]
    return torch.stack(pair[::-1] if high_first else pair, -1).flatten(-2).int()


def e2m1(codes: Tensor) -> Tensor:
    size = codes & 7
    value = torch.where(size < 2, size, (2 + (size & 1)) << (size >> 1) >> 1).float() / 2
    return torch.where(codes >= 8, -value, value)


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
    """A stream along the last axis, low bits first."""
    start = _count(count, words) * bits
    first, last = (words[..., at // 32].long() for at in (start, start + bits - 1))
    return ((first & 0xFFFFFFFF | last << 32) >> start % 32).int() & (2**bits - 1)


def _group_of(group_size: int, length: int, like: Tensor) -> Tensor:
    return _count(length, like) // (max(length, 1) if group_size == -1 else group_size)


def bnb4(
    packed: Tensor,
    absmax: Tensor,
    code: Tensor,
    blocksize: int,
    shape: list[int],
    nested_absmax: Tensor | None,
    nested_code: Tensor | None,
    nested_offset: Tensor | None,
) -> Tensor:
    count, scales = math.prod(shape), absmax.flatten()
    if nested_absmax is not None and nested_code is not None and nested_offset is not None:
        outer = nested_absmax.flatten()[_group_of(256, len(scales), scales)]
        scales = nested_code.flatten()[scales.int()] * outer + nested_offset.float().reshape(())
    data = packed.flatten().as_strided([packed.numel()], [1]).view(torch.uint8)
    values = code.flatten()[_nibbles(data, high_first=True)[:count]]
    return (values * scales.float()[_group_of(blocksize, count, scales)]).reshape(shape)


def mxfp4(packed: Tensor, scales: Tensor, transpose: bool) -> Tensor:
    codes = _nibbles(packed.flatten(-2) if is_in_blocks(packed, scales) else packed)
    values = e2m1(codes) * scales.view(torch.float8_e8m0fnu).float().repeat_interleave(32, -1)
    return values.mT if transpose else values


def nvfp4(
    packed: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    divide: bool,
    high_first: bool,
    swizzled: bool,
) -> Tensor:
    *stack, rows, size = torch.atleast_2d(packed).shape
    factors = scales.view(torch.float8_e4m3fn).float()
    if swizzled:
        down, across = ceil_div(rows, 128), ceil_div(size, 32)
        tiles = factors.reshape(*stack, down, across, 32, 4, 4).transpose(-4, -2)
        factors = tiles.reshape(*stack, down * 128, across * 4)[..., :rows, : size // 8]
    if global_scale is not None:
        outer = global_scale.float().reshape([*stack, 1, 1] if global_scale.numel() > 1 else [])
        if outer.device != factors.device:  # a GPU would multiply by a host scalar's reciprocal
            outer = factors.new_full((), outer.item())
        factors = factors / outer if divide else factors * outer
    codes = _nibbles(packed, high_first)
    return e2m1(codes) * factors.repeat_interleave(16, -1).reshape(codes.shape)


def gptq(
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor | None,
    g_idx: Tensor | None,
    bits: int,
    group_size: int,
    version: int,
    transpose: bool,
) -> Tensor:
    codes = _fields(qweight.mT, bits, qweight.shape[-2] * 32 // bits).mT
    k, n = codes.shape[-2:]
    groups = _group_of(group_size, k, codes) if g_idx is None else g_idx.long()
    groups = groups.clamp(0, scales.shape[-2] - 1)[..., None].expand(codes.shape)
    zeros: Tensor | int = 2 ** (bits - 1)
    if qzeros is not None:
        zeros = ((_fields(qzeros, bits, n) + (version == 1)) % 2**bits).gather(-2, groups)
    values = (codes - zeros).float() * scales.float().gather(-2, groups)
    return values.mT if transpose else values


def awq(
    qweight: Tensor, scales: Tensor, qzeros: Tensor | None, group_size: int, transpose: bool
) -> Tensor:
    lane = _count(8, qweight).int()

    def unpack(words: Tensor) -> Tensor:
        return (words[..., None] >> lane // 2 * 4 + lane % 2 * 16 & 15).flatten(-2)

    groups = _group_of(group_size, qweight.shape[-2], qweight)
    zeros = 8 if qzeros is None else unpack(qzeros)[..., groups, :]
    values = (unpack(qweight) - zeros).float() * scales.float()[..., groups, :]
    return values.mT if transpose else values


def pack_quantized(
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    bits: int,
    group_size: int,
    columns: int,
) -> Tensor:
    groups = _group_of(group_size, columns, packed)
    zeros: Tensor | int = 2 ** (bits - 1)
    if zero_points is not None:
        zeros = _fields(zero_points.mT, bits, packed.shape[-2]).mT[..., groups]
    return (_fields(packed, bits, columns) - zeros).float() * scales.float()[..., groups]
