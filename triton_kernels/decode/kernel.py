"""The kernel that dequantizes every packed format: it finds a thread's cell, and stores it.

| Form | A cell | Stored as |
|---|---|---|
| one row | an octet | one vector along the row |
| eight rows | their octets | eight vectors along the rows, or `down` the columns |
| not `aligned` | an octet | single elements, with any strides |

The result's dtype is looked at when the kernel runs, or there would be three times the variants.
"""

import triton
import triton.language as tl

from ..conversions import code_of, encode
from ..facts.arguments import Dense, Divisor, PackedWeight
from ..indexing import quotient
from .blocks import Block
from .operands import (
    Cell,
    address_of,
    as_offset,
    lanes,
    load_bits,
    pointers_to,
    row_of,
    store_bits,
    store_vectors,
)


@triton.jit
def _decode_block(
    weight: PackedWeight, cell: Cell, DECODE: tl.constexpr, FIELDS: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    OCTETS: tl.constexpr = FORM.block_elements // 8
    data = weight.codes
    offset = as_offset(cell.octet // OCTETS, data.column_stride) * FORM.block_bytes
    if FORM.aligned:
        address = pointers_to(row_of(data, cell.matrix, cell.row) + offset, FORM.alignment)
        step = tl.full((), 1, tl.uint32)
    else:
        address, step = address_of(data, cell.matrix, cell.row, offset), data.column_stride
    # Rows are whole blocks, so a thread's place in its block is known from its number alone.
    first = tl.arange(0, cell.octet.numel).to(tl.uint32) % OCTETS * 8
    return DECODE(Block(address, 0, step, weight.books, FIELDS, FORM), first)


@triton.jit
def decode_cell(
    weight: PackedWeight,
    cell: Cell,
    DECODE: tl.constexpr,
    FIELDS: tl.constexpr,
    FORM: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    if FIELDS is None:
        values = DECODE(weight, cell, FORM, ARCH)
    else:
        values = _decode_block(weight, cell, DECODE, FIELDS, FORM)
    return values


@triton.jit
def _look_up(ids: Dense, line: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row that an id names, or else the first; and whether it names one."""
    address = row_of(ids, 0, line)
    if ids.dtype == code_of("int64"):
        wide = load_bits(address, 8)
        row, is_known = wide.to(tl.uint32), wide < rows
    else:
        row = load_bits(address, 4)
        is_known = row < rows
    return tl.where(is_known, row, 0), is_known


@triton.jit
def _store(
    result: Dense,
    cell: Cell,
    bits: tl.tensor,
    inside: tl.tensor,
    columns: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    matrix, row, _, octet = cell
    WIDTH: tl.constexpr = bits.dtype.primitive_bitwidth // 8
    column = octet.to(tl.int64) * 8
    if not FORM.aligned:
        mask = inside & (column + lanes() < columns)
        store_bits(address_of(result, matrix, row, column + lanes()), bits, mask)
    elif FORM.down:
        store_vectors(address_of(result, matrix, row, column + lanes()), bits, inside)
    elif FORM.rows == 8:
        address = row_of(result, matrix, row + lanes()) + column * WIDTH
        store_vectors(address, tl.permute(bits, (1, 0, 2)), inside)
    else:
        store_vectors(row_of(result, matrix, row) + column * WIDTH, bits, inside)


@triton.jit
def dequantize(
    result: Dense,
    weight: PackedWeight,
    ids: Dense,
    cells: tl.tensor,
    minors: tl.tensor,
    majors: tl.tensor,
    patches_across: Divisor,
    patches_down: Divisor,
    DECODE: tl.constexpr,
    FIELDS: tl.constexpr,
    FORM: tl.constexpr,
    RESULTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The minor axis is the one along which the result is contiguous.

    Where the codes are contiguous along the other, neighbouring threads take a patch HEIGHT cells
    high, so that both their loads and their stores fill whole sectors.
    """
    wanted = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)).to(tl.uint32)
    index = tl.minimum(wanted, cells - 1)  # keeps every load in bounds without a mask
    WIDTH: tl.constexpr = 1 if HEIGHT == 1 else max(32 // HEIGHT, 4)
    patch = index // (WIDTH * HEIGHT)
    line = quotient(patch, patches_across)
    matrix = quotient(line, patches_down)
    minor = (patch - line * patches_across.value) * WIDTH + index % WIDTH
    major = (line - matrix * patches_down.value) * HEIGHT + index // WIDTH % HEIGHT
    inside = wanted < cells
    if HEIGHT > 1:
        inside &= (minor < minors) & (major < majors)
        minor, major = tl.minimum(minor, minors - 1), tl.minimum(major, majors - 1)

    if FORM.down:
        cell = Cell(matrix, minor * 8, minor * 8 + lanes()[:, :, None], major)
    elif FORM.rows == 8:
        cell = Cell(matrix, major * 8, major * 8 + lanes()[:, :, None], minor)
    else:
        cell = Cell(matrix, major, major, minor)
    source, is_known = cell, inside
    if FORM.looks_up:
        row, is_known = _look_up(ids, major, weight.rows)
        source = Cell(matrix, row, row, minor)
    values = decode_cell(weight, source, DECODE, FIELDS, FORM, ARCH)
    if FORM.looks_up:
        values = tl.where(is_known, values, float("nan"))

    for choice in tl.static_range(len(RESULTS)):
        if result.dtype == code_of(RESULTS[choice]):
            bits = encode(values, tl.constexpr(RESULTS[choice]), ARCH)
            _store(result, cell, bits, inside, weight.columns, FORM)
