"""GGUF in plain PyTorch. Each function gives elements `e` of all blocks `b`, a row per block."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fusedops._runtime.native import library
from fusedops._triton_kernels.facts.formats import BOOK_BYTES, BOOK_OFFSETS, CODEBOOKS

from .checking import Checked

Blocks = Any  # has each field of the block as an attribute: its bytes, as int32
_DECODERS: dict[str, Callable[[Blocks, Tensor], Tensor]] = {}


def _decoder(function: Callable[[Blocks, Tensor], Tensor]) -> Any:
    _DECODERS[function.__name__.upper()] = function
    return function


@functools.cache
def _codebooks(device: torch.device) -> Tensor:
    data = bytearray(ctypes.string_at(library.fusedops_codebooks(), BOOK_BYTES))
    return torch.frombuffer(data, dtype=torch.int8).to(device)


def _entry(name: str, index: Tensor, e: Tensor) -> Tensor:
    size = CODEBOOKS[name][1]
    return _codebooks(e.device)[BOOK_OFFSETS[name] + index * size + e % size].float()


def _levels(name: str, codes: Tensor) -> Tensor:
    return _codebooks(codes.device)[BOOK_OFFSETS[name] :].view(torch.float32)[codes]


def _read(field: Tensor, offset: Tensor, size: int) -> Tensor:
    return functools.reduce(
        torch.bitwise_or, (field[:, offset + at] << 8 * at for at in range(size))
    )


def _as_half(bits: Tensor) -> Tensor:
    return bits.to(torch.int16).view(torch.float16).float()[:, None]


def _half(field: Tensor) -> Tensor:
    return _as_half(field[:, 0] | field[:, 1] << 8)


def _planes(field: Tensor, e: Tensor, bits: int, run: int = 1) -> Tensor:
    """A run of bytes holds its first codes in the lowest bits of each, and the next above."""
    fields = 8 // bits
    return field[:, e // (run * fields) * run + e % run] >> e // run % fields * bits & 2**bits - 1


def _signed(values: Tensor, signs: Tensor, e: Tensor) -> Tensor:
    return torch.where(signs >> e % 8 & 1 == 1, -values, values)


def _even_signs(bits: Tensor) -> Tensor:
    parity = functools.reduce(torch.bitwise_xor, (bits >> at for at in range(7))) & 1
    return bits & 127 | parity << 7


def _half_up(b: Blocks, scale: Tensor) -> Tensor:
    return _half(b.d) * (scale.float() + 0.5)


def _with_six_bit_scales(b: Blocks, e: Tensor, codes: Tensor) -> Tensor:
    first, second, third = (b.scales[:, start + e // 32 % 4] for start in (0, 4, 8))
    scale = torch.where(e < 128, first & 63, third & 15 | first >> 6 << 4)
    minimum = torch.where(e < 128, second & 63, third >> 4 | second >> 6 << 4)
    return _half(b.d) * scale * codes - _half(b.m) * minimum


def _ternary(index: Tensor, lowered: Tensor, e: Tensor) -> Tensor:
    return _entry("IQ1_S", index, e) + (0.125 - 0.25 * lowered.float())


@_decoder
def q4_0(b: Blocks, e: Tensor) -> Tensor:
    return _half(b.d) * (_planes(b.codes, e, 4, 16) - 8)


@_decoder
def q4_1(b: Blocks, e: Tensor) -> Tensor:
    return _half(b.d) * _planes(b.codes, e, 4, 16) + _half(b.m)


@_decoder
def q5_0(b: Blocks, e: Tensor) -> Tensor:
    return _half(b.d) * ((_planes(b.low, e, 4, 16) | _planes(b.high, e, 1) << 4) - 16)


@_decoder
def q5_1(b: Blocks, e: Tensor) -> Tensor:
    return _half(b.d) * (_planes(b.low, e, 4, 16) | _planes(b.high, e, 1) << 4) + _half(b.m)


@_decoder
def q8_0(b: Blocks, e: Tensor) -> Tensor:
    return _half(b.d) * b.codes.to(torch.int8)


@_decoder
def q2_k(b: Blocks, e: Tensor) -> Tensor:
    both = b.scales[:, e // 16]
    return _half(b.d) * (both & 15) * _planes(b.codes, e, 2, 32) - _half(b.m) * (both >> 4)


@_decoder
def q3_k(b: Blocks, e: Tensor) -> Tensor:
    scale = _planes(b.low_scales, e // 16, 4, 8) | _planes(b.high_scales, e // 16, 2, 4) << 4
    codes = _planes(b.low, e, 2, 32) | _planes(b.high, e, 1, 32) << 2
    return _half(b.d) * (scale - 32) * (codes - 4)


@_decoder
def q4_k(b: Blocks, e: Tensor) -> Tensor:
    return _with_six_bit_scales(b, e, _planes(b.codes, e, 4, 32))


@_decoder
def q5_k(b: Blocks, e: Tensor) -> Tensor:
    return _with_six_bit_scales(b, e, _planes(b.low, e, 4, 32) | _planes(b.high, e, 1, 32) << 4)


@_decoder
def q6_k(b: Blocks, e: Tensor) -> Tensor:
    codes = _planes(b.low, e, 4, 64) | _planes(b.high, e, 2, 32) << 4
    return _half(b.d) * b.scales[:, e // 16].to(torch.int8) * (codes - 32)


@_decoder
def iq4_nl(b: Blocks, e: Tensor) -> Tensor:
    return _half(b.d) * _levels("IQ4", _planes(b.codes, e, 4, 16))


@_decoder
def iq4_xs(b: Blocks, e: Tensor) -> Tensor:
    scale = _planes(b.low_scales, e // 32, 4) | _planes(b.high_scales, e // 32, 2) << 4
    return _half(b.d) * (scale - 32) * _levels("IQ4", _planes(b.codes, e, 4, 16))


@_decoder
def iq3_s(b: Blocks, e: Tensor) -> Tensor:
    sizes = _entry("IQ3_S", b.low[:, e // 4] | _planes(b.high, e // 4, 1) << 8, e)
    return _signed(
        _half(b.d) * (1 + 2 * _planes(b.scales, e // 32, 4)) * sizes, b.signs[:, e // 8], e
    )


@_decoder
def iq3_xxs(b: Blocks, e: Tensor) -> Tensor:
    word, sizes = _read(b.words, e // 32 * 4, 4), _entry("IQ3_XXS", b.indices[:, e // 4], e)
    signs = _even_signs(word >> e // 8 % 4 * 7)
    return _signed(_half_up(b, word >> 28 & 15) * 0.5 * sizes, signs, e)


@_decoder
def iq2_s(b: Blocks, e: Tensor) -> Tensor:
    sizes = _entry("IQ2_S", b.low[:, e // 8] | _planes(b.high, e // 8, 2) << 8, e)
    return _signed(_half_up(b, _planes(b.scales, e // 16, 4)) * 0.25 * sizes, b.signs[:, e // 8], e)


@_decoder
def iq2_xs(b: Blocks, e: Tensor) -> Tensor:
    word, scale = _read(b.words, e // 8 * 2, 2), _half_up(b, _planes(b.scales, e // 16, 4)) * 0.25
    return _signed(scale * _entry("IQ2_XS", word & 511, e), _even_signs(word >> 9), e)


@_decoder
def iq2_xxs(b: Blocks, e: Tensor) -> Tensor:
    word = _read(b.groups, e // 32 * 8 + 4, 4)
    sizes = _entry("IQ2_XXS", b.groups[:, e // 32 * 8 + e // 8 % 4], e)
    signs = _even_signs(word >> e // 8 % 4 * 7)
    return _signed(_half_up(b, word >> 28 & 15) * 0.25 * sizes, signs, e)


@_decoder
def iq1_s(b: Blocks, e: Tensor) -> Tensor:
    word = _read(b.words, e // 32 * 2, 2)
    index = b.low[:, e // 8] | (word >> e // 8 % 4 * 3 & 7) << 8
    return _half(b.d) * (2 * (word >> 12 & 7) + 1) * _ternary(index, word >> 15, e)


@_decoder
def iq1_m(b: Blocks, e: Tensor) -> Tensor:
    d = _as_half(sum(b.scales[:, 2 * at + 1] >> 4 << 4 * at for at in range(4)))  # type: ignore[arg-type]
    scale, high = _read(b.scales, e // 64 * 2, 2) >> e // 16 % 4 * 3 & 7, _planes(b.high, e // 8, 4)
    return d * (2 * scale + 1) * _ternary(b.low[:, e // 8] | (high & 7) << 8, high >> 3, e)


@_decoder
def tq1_0(b: Blocks, e: Tensor) -> Tensor:
    """A byte is a fraction of 256 whose digits in base 3 are the values."""
    fractions = torch.cat([b.first.repeat(1, 5), b.second.repeat(1, 5), b.last.repeat(1, 4)], 1)
    digit = torch.where(e < 160, e // 32, torch.where(e < 240, e // 16 - 10, e // 4 - 60))
    return _half(b.d) * (((fractions * 3**digit & 255) * 3 >> 8) - 1)


@_decoder
def tq2_0(b: Blocks, e: Tensor) -> Tensor:
    return _half(b.d) * (_planes(b.codes, e, 2, 32) - 1)


@_decoder
def q1_0(b: Blocks, e: Tensor) -> Tensor:
    return _half(b.d) * (2 * _planes(b.signs, e, 1) - 1)


@_decoder
def q2_0(b: Blocks, e: Tensor) -> Tensor:
    return _half(b.d) * (_planes(b.codes, e, 2) - 1)


@_decoder
def mxfp4(b: Blocks, e: Tensor) -> Tensor:
    byte = b.exponent
    scale = torch.where(byte < 2, (byte + 1) << 21, (byte - 1) << 23).view(torch.float32)
    return scale * _levels("DOUBLED_E2M1", _planes(b.codes, e, 4, 16))


@_decoder
def nvfp4(b: Blocks, e: Tensor) -> Tensor:
    byte = b.scales[:, e // 16]
    fields = byte & 127
    normal = ((fields + (119 << 3)) << 20).view(torch.float32)
    scale = torch.where(fields < 8, fields.float() / 1024, normal) * (byte != 127)
    return scale * _levels("DOUBLED_E2M1", _planes(b.codes, e, 4, 8))


def gguf(w: Checked) -> Tensor:
    data, block = w.tensors[0], w.row.block
    assert block is not None
    if data.dtype != torch.uint8:
        return data.float()
    blocks = data.reshape(data.numel() // block.size, block.size)
    if block.dtype:
        aligned = blocks.new_empty(blocks.shape).copy_(blocks)
        return aligned.view(getattr(torch, block.dtype)).float()
    fields = zip(block.fields, blocks.int().split(list(block.fields.values()), 1), strict=True)
    e = torch.arange(block.elements, dtype=torch.int32, device=data.device)
    return _DECODERS[w.row.name](SimpleNamespace(**dict(fields)), e)
