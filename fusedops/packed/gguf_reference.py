"""GGUF in plain PyTorch. Each function gives elements `e` of all blocks `b`, a row per block."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fusedops.triton_kernels.formats import CODEBOOK_BYTES, CODEBOOKS, GGUF_BLOCKS, GGUF_FLOATS

from ..runtime.native import library
from .reference import e2m1

Decoder = Callable[[Tensor, Tensor], Tensor]
_DECODERS: dict[str, Decoder] = {}
_CODEBOOKS_ON: dict[str, Tensor] = {}


def _decoder(function: Decoder) -> Decoder:
    _DECODERS[function.__name__.upper()] = function
    return function


def _codebooks(device: torch.device) -> Tensor:
    if str(device) not in _CODEBOOKS_ON:
        data = bytearray(ctypes.string_at(library.fusedops_codebooks(), CODEBOOK_BYTES))
        _CODEBOOKS_ON[str(device)] = torch.frombuffer(data, dtype=torch.int8).to(device)
    return _CODEBOOKS_ON[str(device)]


def _entry(name: str, index: Tensor, e: Tensor, size: int = 8) -> Tensor:
    return _codebooks(e.device)[CODEBOOKS[name] + index * size + e % size].float()


def _iq4_levels(codes: Tensor) -> Tensor:
    return _codebooks(codes.device)[CODEBOOKS["IQ4"] :].view(torch.float32)[codes]


def _read(b: Tensor, offset: Tensor, size: int) -> Tensor:
    return functools.reduce(torch.bitwise_or, (b[:, offset + at] << 8 * at for at in range(size)))


def _as_half(bits: Tensor) -> Tensor:
    return bits.to(torch.int16).view(torch.float16).float()


def _half(b: Tensor, offset: int) -> Tensor:
    return _as_half(b[:, offset] | b[:, offset + 1] << 8)[:, None]


def _nibble(b: Tensor, offset: int, index: Tensor) -> Tensor:
    return b[:, offset + index // 2] >> index % 2 * 4 & 15


def _planes(b: Tensor, offset: int, e: Tensor, bits: int, run: int) -> Tensor:
    """A run of bytes holds its first values in the lowest field of each, and the next above."""
    fields = 8 // bits
    return (
        b[:, offset + e // (run * fields) * run + e % run] >> e // run % fields * bits & 2**bits - 1
    )


def _signed(values: Tensor, signs: Tensor, e: Tensor) -> Tensor:
    return torch.where(signs >> e % 8 & 1 == 1, -values, values)


def _even_signs(bits: Tensor) -> Tensor:
    parity = functools.reduce(torch.bitwise_xor, (bits >> at for at in range(7))) & 1
    return bits & 127 | parity << 7


def _half_up(b: Tensor, scale: Tensor) -> Tensor:
    return _half(b, 0) * (scale.float() + 0.5)


def _scaled_k(b: Tensor, e: Tensor, codes: Tensor) -> Tensor:
    first, second, third = (b[:, offset + e // 32 % 4] for offset in (4, 8, 12))
    scale = torch.where(e < 128, first & 63, third & 15 | first >> 6 << 4)
    minimum = torch.where(e < 128, second & 63, third >> 4 | second >> 6 << 4)
    return _half(b, 0) * scale * codes - _half(b, 2) * minimum


def _ternary(index: Tensor, lowered: Tensor, e: Tensor) -> Tensor:
    return _entry("IQ1_S", index, e) + (0.125 - 0.25 * lowered.float())


def _doubled_e2m1(codes: Tensor) -> Tensor:
    return e2m1(codes) * 2 + 0.0  # GGUF has no negative zero


@_decoder
def q4_0(b: Tensor, e: Tensor) -> Tensor:
    return _half(b, 0) * (_planes(b, 2, e, 4, 16) - 8)


@_decoder
def q4_1(b: Tensor, e: Tensor) -> Tensor:
    return _half(b, 0) * _planes(b, 4, e, 4, 16) + _half(b, 2)


@_decoder
def q5_0(b: Tensor, e: Tensor) -> Tensor:
    return _half(b, 0) * ((_planes(b, 6, e, 4, 16) | _planes(b, 2, e, 1, 1) << 4) - 16)


@_decoder
def q5_1(b: Tensor, e: Tensor) -> Tensor:
    return _half(b, 0) * (_planes(b, 8, e, 4, 16) | _planes(b, 4, e, 1, 1) << 4) + _half(b, 2)


@_decoder
def q8_0(b: Tensor, e: Tensor) -> Tensor:
    return _half(b, 0) * b[:, 2 + e].to(torch.int8)


@_decoder
def q2_k(b: Tensor, e: Tensor) -> Tensor:
    both = b[:, e // 16]
    return _half(b, 80) * (both & 15) * _planes(b, 16, e, 2, 32) - _half(b, 82) * (both >> 4)


@_decoder
def q3_k(b: Tensor, e: Tensor) -> Tensor:
    scale = _planes(b, 96, e // 16, 4, 8) | _planes(b, 104, e // 16, 2, 4) << 4
    codes = _planes(b, 32, e, 2, 32) | _planes(b, 0, e, 1, 32) << 2
    return _half(b, 108) * (scale - 32) * (codes - 4)


@_decoder
def q4_k(b: Tensor, e: Tensor) -> Tensor:
    return _scaled_k(b, e, _planes(b, 16, e, 4, 32))


@_decoder
def q5_k(b: Tensor, e: Tensor) -> Tensor:
    return _scaled_k(b, e, _planes(b, 48, e, 4, 32) | _planes(b, 16, e, 1, 32) << 4)


@_decoder
def q6_k(b: Tensor, e: Tensor) -> Tensor:
    codes = _planes(b, 0, e, 4, 64) | _planes(b, 128, e, 2, 32) << 4
    return _half(b, 208) * b[:, 192 + e // 16].to(torch.int8) * (codes - 32)


@_decoder
def iq4_nl(b: Tensor, e: Tensor) -> Tensor:
    return _half(b, 0) * _iq4_levels(_planes(b, 2, e, 4, 16))


@_decoder
def iq4_xs(b: Tensor, e: Tensor) -> Tensor:
    scale = _nibble(b, 4, e // 32) | _planes(b, 2, e // 32, 2, 1) << 4
    return _half(b, 0) * (scale - 32) * _iq4_levels(_planes(b, 8, e, 4, 16))


@_decoder
def iq3_s(b: Tensor, e: Tensor) -> Tensor:
    sizes = _entry("IQ3_S", b[:, 2 + e // 4] | _planes(b, 66, e // 4, 1, 1) << 8, e, 4)
    return _signed(_half(b, 0) * (1 + 2 * _nibble(b, 106, e // 32)) * sizes, b[:, 74 + e // 8], e)


@_decoder
def iq3_xxs(b: Tensor, e: Tensor) -> Tensor:
    word, sizes = _read(b, 66 + e // 32 * 4, 4), _entry("IQ3_XXS", b[:, 2 + e // 4], e, 4)
    signs = _even_signs(word >> e // 8 % 4 * 7)
    return _signed(_half_up(b, word >> 28 & 15) * 0.5 * sizes, signs, e)


@_decoder
def iq2_s(b: Tensor, e: Tensor) -> Tensor:
    sizes = _entry("IQ2_S", b[:, 2 + e // 8] | _planes(b, 66, e // 8, 2, 1) << 8, e)
    return _signed(_half_up(b, _nibble(b, 74, e // 16)) * 0.25 * sizes, b[:, 34 + e // 8], e)


@_decoder
def iq2_xs(b: Tensor, e: Tensor) -> Tensor:
    word, scale = _read(b, 2 + e // 8 * 2, 2), _half_up(b, _nibble(b, 66, e // 16)) * 0.25
    return _signed(scale * _entry("IQ2_XS", word & 511, e), _even_signs(word >> 9), e)


@_decoder
def iq2_xxs(b: Tensor, e: Tensor) -> Tensor:
    word = _read(b, 6 + e // 32 * 8, 4)
    sizes = _entry("IQ2_XXS", b[:, 2 + e // 32 * 8 + e // 8 % 4], e)
    signs = _even_signs(word >> e // 8 % 4 * 7)
    return _signed(_half_up(b, word >> 28 & 15) * 0.25 * sizes, signs, e)


@_decoder
def iq1_s(b: Tensor, e: Tensor) -> Tensor:
    word = _read(b, 34 + e // 32 * 2, 2)
    index = b[:, 2 + e // 8] | (word >> e // 8 % 4 * 3 & 7) << 8
    return _half(b, 0) * (2 * (word >> 12 & 7) + 1) * _ternary(index, word >> 15, e)


@_decoder
def iq1_m(b: Tensor, e: Tensor) -> Tensor:
    d = _as_half(b[:, 49] >> 4 | b[:, 51] >> 4 << 4 | b[:, 53] >> 4 << 8 | b[:, 55] >> 4 << 12)
    scale, high = _read(b, 48 + e // 64 * 2, 2) >> e // 16 % 4 * 3 & 7, _nibble(b, 32, e // 8)
    return d[:, None] * (2 * scale + 1) * _ternary(b[:, e // 8] | (high & 7) << 8, high >> 3, e)


@_decoder
def tq1_0(b: Tensor, e: Tensor) -> Tensor:
    """A byte is a fraction of 256 whose digits in base 3 are the values."""
    offset = torch.where(e < 160, e % 32, torch.where(e < 240, 32 + e % 16, 48 + e % 4))
    digit = torch.where(e < 160, e // 32, torch.where(e < 240, e // 16 - 10, e // 4 - 60))
    return _half(b, 52) * (((b[:, offset] * 3**digit & 255) * 3 >> 8) - 1)


@_decoder
def tq2_0(b: Tensor, e: Tensor) -> Tensor:
    return _half(b, 64) * (_planes(b, 0, e, 2, 32) - 1)


@_decoder
def mxfp4(b: Tensor, e: Tensor) -> Tensor:
    byte = b[:, :1]
    scale = torch.where(byte < 2, (byte + 1) << 21, (byte - 1) << 23).view(torch.float32)
    return scale * _doubled_e2m1(_planes(b, 1, e, 4, 16))


@_decoder
def nvfp4(b: Tensor, e: Tensor) -> Tensor:
    byte = b[:, e // 16]
    fields = byte & 127
    normal = ((fields + (119 << 3)) << 20).view(torch.float32)
    scale = torch.where(fields < 8, fields.float() / 1024, normal) * (byte != 127)
    return scale * _doubled_e2m1(_planes(b, 4, e, 4, 8))


def gguf(data: Tensor, qtype: str) -> Tensor:
    if data.dtype != torch.uint8:
        return data.float()
    elements, size = GGUF_BLOCKS[qtype]
    shape = [*data.shape[:-1], data.shape[-1] // size * elements]
    blocks = data.reshape(data.numel() // size, size)
    if qtype in GGUF_FLOATS:
        aligned = blocks.new_empty(blocks.shape).copy_(blocks)
        return aligned.view(getattr(torch, GGUF_FLOATS[qtype])).float().reshape(shape)
    e = torch.arange(elements, dtype=torch.int32, device=data.device)
    return _DECODERS[qtype](blocks.int(), e).reshape(shape)
