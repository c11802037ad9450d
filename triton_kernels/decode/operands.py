"""What the decoders share: finding and loading their operands, and turning codes into floats.

An octet is eight neighbours in a row. A thread decodes a cell, which is one octet or those of eight
rows. Tensors broadcast to [rows, 8, cells]: with cells last, Triton keeps a cell in one thread.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..conversions import bits_type, code_of, decode, from_bits, unsigned_type, widened
from ..facts.arguments import Matrices, PackedWeight
from ..facts.codes import Flag

_FLOATS = tl.constexpr(("float32", "float16", "bfloat16", "float64"))


class Cell(NamedTuple):
    matrix: Any
    row: Any  # the first
    rows: Any
    octet: Any


@triton.constexpr_function
def _flag(name: str) -> int:
    return int(Flag[name])


@triton.jit
def has_flag(weight: PackedWeight, NAME: tl.constexpr) -> tl.tensor:
    return weight.flags & _flag(NAME) != 0


@triton.jit
def lanes() -> tl.tensor:
    return tl.arange(0, 8).to(tl.uint32)[:, None]


@triton.jit
def columns_of(octet: tl.tensor, weight: PackedWeight) -> tl.tensor:
    """Past the end of a ragged row, the last column again."""
    return tl.minimum(octet.to(tl.int64) * 8 + lanes(), weight.columns - 1)


@triton.jit
def as_offset(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """As wide as the layout's offsets, so that it can be multiplied."""
    return index.to(stride.dtype)


@triton.jit
def is_given(part: Matrices) -> tl.tensor:
    return part.address.to(tl.uint64) != 0


@triton.jit
def row_of(part: Matrices, matrix: tl.tensor, row: tl.tensor) -> tl.tensor:
    return part.address + (matrix * part.stack_stride + row * part.row_stride)


@triton.jit
def address_of(part: Matrices, matrix: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return part.address + (
        matrix * part.stack_stride + row * part.row_stride + column * part.column_stride
    )


@triton.jit
def pointers_to(address: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return address.to(tl.pointer_type(unsigned_type(WIDTH)))


@triton.jit
def _flat(values: tl.tensor) -> tl.tensor:
    """Triton spreads an access with several axes over threads as it likes; a flat one by cell."""
    return values if len(values.shape) == 1 else tl.reshape(values, (values.numel,))


@triton.jit
def _vectors(starts: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[lane, vector], for aligned vectors of at most eight elements and 16 bytes."""
    LANES: tl.constexpr = min(8, 16 // WIDTH)
    pointers = pointers_to(_flat(starts), WIDTH)[None, :] + tl.arange(0, LANES)[:, None]
    return tl.multiple_of(pointers, [LANES * WIDTH, WIDTH])


@triton.jit
def load_bits(address: tl.tensor, WIDTH: tl.constexpr, ALONG: tl.constexpr = None) -> tl.tensor:
    """One element at each address, or eight neighbours ALONG the "row" or the "column"."""
    if ALONG is None:
        bits = tl.load(pointers_to(_flat(address), WIDTH))
        if len(address.shape) > 1:
            bits = tl.reshape(bits, address.shape)
    else:
        LANES: tl.constexpr = min(8, 16 // WIDTH)
        vectors = tl.load(_vectors(_flat(address) + 16 * tl.arange(0, 8 // LANES)[:, None], WIDTH))
        CELLS: tl.constexpr = address.shape[len(address.shape) - 1]
        bits = tl.permute(tl.reshape(vectors, (LANES, 8 // LANES, address.numel)), (1, 0, 2))
        if ALONG == "row":
            bits = tl.reshape(bits, (8, CELLS))
        else:
            bits = tl.reshape(bits, (8, address.numel // CELLS, CELLS))
    return bits


@triton.jit
def load_if(wanted: tl.tensor, address: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Zeros if not wanted. Unlike a branch, this does not hold back the loads that follow it."""
    if len(wanted.shape) > 0:
        wanted = _flat(tl.broadcast_to(wanted, address.shape))
    bits = tl.load(pointers_to(_flat(address), WIDTH), wanted, 0)
    return tl.reshape(bits, address.shape)


@triton.jit
def join_halves(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return low.to(tl.uint64) | high.to(tl.uint64) << 32


@triton.jit
def read_bytes(
    start: tl.tensor, step: tl.tensor, offset: tl.tensor, BYTES: tl.constexpr
) -> tl.tensor:
    """Bytes that lie `step` apart, in loads as wide as the element type of the pointer `start`."""
    UNIT: tl.constexpr = min(BYTES, start.dtype.element_ty.primitive_bitwidth // 8)
    if BYTES == 8 and UNIT < 8:
        word = join_halves(
            read_bytes(start, step, offset, 4), read_bytes(start, step, offset + 4, 4)
        )
    else:
        address = start.to(tl.pointer_type(tl.uint8)) + offset * step
        word = load_bits(address, UNIT).to(tl.uint64 if BYTES == 8 else tl.uint32)
        for piece in tl.static_range(1, BYTES // UNIT):
            word |= load_bits(address + piece * UNIT * step, UNIT).to(tl.uint32) << 8 * UNIT * piece
    return word


@triton.jit
def store_bits(address: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> None:
    pointers = pointers_to(_flat(address), bits.dtype.primitive_bitwidth // 8)
    tl.store(pointers, _flat(bits), _flat(mask))


@triton.jit
def _traded(values: tl.tensor, PAIR: tl.constexpr, CELLS: tl.constexpr) -> tl.tensor:
    """From [lane, part, line, cell], the order in which PAIR threads share each one's cell."""
    LANES: tl.constexpr = values.shape[0]
    LINES: tl.constexpr = values.shape[2] // CELLS
    parts = tl.reshape(values, (LANES, values.shape[1], LINES, CELLS // PAIR, PAIR))
    return tl.reshape(tl.permute(parts, (0, 2, 4, 3, 1)), (LANES, values.numel // LANES))


@triton.jit
def store_vectors(address: tl.tensor, bits: tl.tensor, inside: tl.tensor) -> None:
    """The first axis of `bits` is eight neighbours. `inside` masks whole cells.

    Eight float32 are two vectors. Neighbouring threads trade them, since a store that fills only
    half of each 32-byte sector is much slower.
    """
    WIDTH: tl.constexpr = bits.dtype.primitive_bitwidth // 8
    PARTS: tl.constexpr = max(1, WIDTH // 2)
    CELLS: tl.constexpr = inside.numel
    vectors = tl.permute(tl.reshape(bits, (PARTS, 8 // PARTS, address.numel)), (1, 0, 2))
    starts = (_flat(address) + 16 * tl.arange(0, PARTS)[:, None])[None, :, :]
    mask = tl.broadcast_to(inside[None, :], (starts.numel // CELLS, CELLS))
    tl.store(
        _vectors(_traded(starts, PARTS, CELLS), WIDTH),
        _traded(vectors, PARTS, CELLS),
        _traded(tl.reshape(mask, starts.shape), PARTS, CELLS),
    )


@triton.jit
def load_scales(
    part: Matrices, address: tl.tensor, ARCH: tl.constexpr, ALONG: tl.constexpr = None
) -> tl.tensor:
    """float32, float16 or bfloat16. Call it last: the branch waits for its load."""
    if part.dtype == code_of("float32"):
        scales = decode(load_bits(address, 4, ALONG), "float32", ARCH)
    else:
        scales = widened(load_bits(address, 2, ALONG), part.dtype, ARCH)
    return scales


@triton.jit
def load_scalar(
    part: Matrices, matrix: tl.tensor, weight: PackedWeight, ARCH: tl.constexpr
) -> tl.tensor:
    """One float per matrix, or the constant that stands in for it."""
    address = part.address + matrix * part.stack_stride
    value = weight.constant
    if len(address.shape) > 0:
        value = tl.broadcast_to(value, address.shape)
    for choice in tl.static_range(4):
        if part.dtype == code_of(_FLOATS[choice]):
            pointers = address.to(tl.pointer_type(bits_type(_FLOATS[choice])))
            value = decode(tl.load(pointers), tl.constexpr(_FLOATS[choice]), ARCH).to(tl.float32)
    return value


@triton.jit
def tiny_e2m1(word: tl.tensor, shifts: tl.tensor) -> tl.tensor:
    """The nibbles at `shifts` dropped into a float32, which is then 2^-126 of their value."""
    leading = (word << (28 - shifts)).to(tl.int32, bitcast=True)
    return from_bits((leading >> 6) & (-(2**31) + (7 << 22)))
