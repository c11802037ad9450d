"""Any packed format as FP8 with a scale for each row, without a dense copy in between."""

import triton
import triton.language as tl

from ..conversions import encode
from ..facts.arguments import PackedWeight
from .kernel import decode_cell
from .operands import Cell, store_vectors

_LARGEST = tl.constexpr(448.0)


@triton.jit
def requantize(
    codes: tl.tensor,
    scales: tl.tensor,
    weight: PackedWeight,
    DECODE: tl.constexpr,
    FIELDS: tl.constexpr,
    FORM: tl.constexpr,
    PARTS: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program holds a row in its registers. Past the end, threads decode its last block again."""
    octets, row = (weight.columns // 8).to(tl.uint32), tl.program_id(0).to(tl.uint32)
    places = tl.arange(0, VECTORS).to(tl.uint32)
    parts, largest, rows = (), tl.zeros([VECTORS], tl.float32), row + 0 * places
    for part in tl.static_range(PARTS):
        cell = Cell(0 * places, rows, rows, tl.minimum(part * VECTORS + places, octets - 1))
        parts += (decode_cell(weight, cell, DECODE, FIELDS, FORM, ARCH).to(tl.float32),)
        largest = tl.maximum(largest, tl.max(tl.abs(parts[part]), 0))
    scale = tl.maximum(tl.max(largest) / _LARGEST, 2.0**-126)
    tl.store(scales + row, scale)
    inverse, start = 1 / scale, codes + row * weight.columns
    for part in tl.static_range(PARTS):
        octet, bits = part * VECTORS + places, encode(parts[part] * inverse, "float8_e4m3fn", ARCH)
        store_vectors(start + 8 * octet, bits, octet < octets)
