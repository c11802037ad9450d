"""The kernel of every packed format: it finds a thread's cell, has it decoded, and stores it.

| Layout | A cell | Stored as |
|---|---|---|
| rows | an octet | one vector along the row |
| bands | the octets of eight rows | eight vectors along the rows |
| columns | the octets of eight rows | eight vectors down the columns |
| general | an octet | single elements, with any strides |

The result's dtype is looked at when the kernel runs, or there would be three times the variants.
"""

import triton
import triton.language as tl

from ..conversions import code_of, encode
from .operands import (
    CODEBOOKS,
    CODES,
    COLUMN_STRIDE,
    COLUMNS,
    DTYPE,
    RESULT,
    address_of,
    as_offset,
    lanes,
    pointers_to,
    quotient,
    row_of,
    store_bits,
    store_vectors,
)


@triton.jit
def _decode_block(
    data: tl.tuple, cell: tl.tuple, settings: tl.tuple, DECODE: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    matrix, row, _, octet = cell
    offset = as_offset(octet // FORM.block_octets, data[COLUMN_STRIDE]) * FORM.block_bytes
    if FORM.layout == "general":
        block = (address_of(data, matrix, row, offset), data[COLUMN_STRIDE])
    else:
        ALIGNMENT: tl.constexpr = min(8, FORM.block_bytes & -FORM.block_bytes)
        block = (
            pointers_to(row_of(data, matrix, row) + offset, ALIGNMENT),
            tl.full((), 1, tl.uint32),
        )
    # Rows are whole blocks, so a thread has the same octet of each, and works out its place once.
    within = tl.arange(0, octet.numel).to(tl.uint32) % FORM.block_octets
    return DECODE(block, within, settings[CODEBOOKS])


@triton.jit
def _store(
    result: tl.tuple,
    cell: tl.tuple,
    bits: tl.tensor,
    inside: tl.tensor,
    settings: tl.tuple,
    FORM: tl.constexpr,
) -> None:
    matrix, row, _, octet = cell
    WIDTH: tl.constexpr = bits.dtype.primitive_bitwidth // 8
    column = octet.to(tl.int64) * 8
    if FORM.layout == "general":
        mask = inside & (column + lanes() < settings[COLUMNS])
        store_bits(address_of(result, matrix, row, column + lanes()), bits, mask)
    elif FORM.layout == "columns":
        store_vectors(address_of(result, matrix, row, column + lanes()), bits, inside)
    elif FORM.layout == "bands":
        address = row_of(result, matrix, row + lanes()) + column * WIDTH
        store_vectors(address, tl.permute(bits, (1, 0, 2)), inside)
    else:
        store_vectors(row_of(result, matrix, row) + column * WIDTH, bits, inside)


@triton.jit
def packed(
    parts: tl.tuple,
    cells: tl.tensor,
    minors: tl.tensor,
    majors: tl.tensor,
    patches_across: tl.tuple,
    patches_down: tl.tuple,
    settings: tl.tuple,
    DECODE: tl.constexpr,
    FORM: tl.constexpr,
    RESULTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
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
    minor = (patch - line * patches_across[0]) * WIDTH + index % WIDTH
    major = (line - matrix * patches_down[0]) * HEIGHT + index // WIDTH % HEIGHT
    inside = wanted < cells
    if HEIGHT > 1:
        inside &= (minor < minors) & (major < majors)
        minor, major = tl.minimum(minor, minors - 1), tl.minimum(major, majors - 1)

    if FORM.layout == "columns":
        cell = (matrix, minor * 8, minor * 8 + lanes()[:, :, None], major)
    elif FORM.layout == "bands":
        cell = (matrix, major * 8, major * 8 + lanes()[:, :, None], minor)
    else:
        cell = (matrix, major, major, minor)
    if FORM.block_bytes:
        values = _decode_block(parts[CODES], cell, settings, DECODE, FORM)
    else:
        values = DECODE(parts, cell, settings, FORM, ARCH)

    for choice in tl.static_range(len(RESULTS)):
        if parts[RESULT][DTYPE] == code_of(RESULTS[choice]):
            bits = encode(values, tl.constexpr(RESULTS[choice]), ARCH)
            _store(parts[RESULT], cell, bits, inside, settings, FORM)
