"""The formats whose scales lie in other tensors. Each function gives the float32 values of a cell.

In the "general" layout nothing is aligned, and a row may end inside an octet.
"""

import triton
import triton.language as tl

from ..conversions import bits_type, code_of, decode, from_bits
from ..indexing import divide
from .operands import (
    BITS,
    BLOCK_STRIDE,
    CODES,
    COLUMN_STRIDE,
    DIVIDE,
    DTYPE,
    FLAGS,
    GROUP,
    GROUP_IN_ELEMENTS,
    GROUPS,
    HIGH_FIRST,
    OUTER_SCALES,
    ROW_STRIDE,
    SCALE_TABLE,
    SCALES,
    SWIZZLED,
    TABLE,
    ZERO_PLUS_ONE,
    ZEROS,
    address_of,
    as_offset,
    columns_of,
    is_given,
    lanes,
    load_bits,
    load_if,
    load_scalar,
    load_scales,
    quotient,
    read,
    row_of,
    tiny_e2m1,
)


@triton.jit
def plain(
    parts: tl.tuple, cell: tl.tuple, settings: tl.tuple, FORM: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """GGUF's ordinary floats, given as such or as bytes."""
    matrix, row, _, octet = cell
    data = parts[CODES]
    WIDTH: tl.constexpr = bits_type(FORM.floats).primitive_bitwidth // 8
    if FORM.layout == "general":
        in_bytes = data[DTYPE] == code_of("uint8")
        column = columns_of(octet, settings) * tl.where(in_bytes, WIDTH, 1)
        step = tl.where(in_bytes, data[COLUMN_STRIDE], 1)
        bits = read((address_of(data, matrix, row, column), step), 0, WIDTH)
    else:
        bits = load_bits(row_of(data, matrix, row) + octet * 8 * WIDTH, WIDTH, "row")
    return decode(bits.to(bits_type(FORM.floats)), tl.constexpr(FORM.floats), ARCH).to(tl.float32)


@triton.jit
def _flat_floats(part: tl.tuple, index: tl.tensor) -> tl.tensor:
    return from_bits(load_bits(part[0] + index * part[COLUMN_STRIDE], 4))


@triton.jit
def bnb4(
    parts: tl.tuple, cell: tl.tuple, settings: tl.tuple, FORM: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    _, _, _, octet = cell
    if FORM.layout == "general":
        byte = load_bits(parts[CODES][0] + (columns_of(octet, settings) >> 1), 1)
        levels = (byte.to(tl.uint32) >> (lanes() ^ 1) % 2 * 4 & 15) * parts[TABLE][COLUMN_STRIDE]
    else:
        levels = (load_bits(parts[CODES][0] + octet * 4, 4) >> (lanes() ^ 1) * 4 & 15) * 4
    block = quotient(octet, settings[GROUP])
    absmax = parts[SCALES][0] + block * parts[SCALES][COLUMN_STRIDE]
    if FORM.nested:
        byte_scale, outer = tl.load(absmax), _flat_floats(parts[OUTER_SCALES], block // 256)
        offset = load_scalar(parts[ZEROS], 0, settings, ARCH)
        scale = _flat_floats(parts[SCALE_TABLE], byte_scale.to(tl.uint32)) * outer + offset
    else:
        scale = load_scales(parts[SCALES], absmax, ARCH)
    return from_bits(load_bits(parts[TABLE][0] + levels, 4)) * scale


@triton.jit
def _nibble_word(
    codes: tl.tuple, cell: tl.tuple, settings: tl.tuple, OCTETS: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """The four bytes of an octet, in blocks of OCTETS."""
    matrix, _, rows, octet = cell
    block = row_of(codes, matrix, rows) + octet // OCTETS * settings[BLOCK_STRIDE]
    if FORM.layout == "general":
        word = read((block, codes[COLUMN_STRIDE]), octet % OCTETS * 4, 4)
    else:
        word = load_bits(block + octet % OCTETS * 4, 4)
    return word


@triton.jit
def mxfp4(
    parts: tl.tuple, cell: tl.tuple, settings: tl.tuple, FORM: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    matrix, _, rows, octet = cell
    word = _nibble_word(parts[CODES], cell, settings, 4, FORM)
    scale = load_bits(address_of(parts[SCALES], matrix, rows, octet // 4), 1)
    return tiny_e2m1(word, lanes() * 4) * 2.0**126 * decode(scale, "float8_e8m0fnu", ARCH)


@triton.jit
def nvfp4(
    parts: tl.tuple, cell: tl.tuple, settings: tl.tuple, FORM: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    matrix, row, _, octet = cell
    word = _nibble_word(parts[CODES], cell, settings, 2, FORM)
    place = octet // 2
    if settings[FLAGS] & SWIZZLED:  # tiles of 128 x 4; the row stride is zero
        tile = row // 128 * ((settings[GROUPS] + 3) // 4) + place // 4
        place = tile * 512 + row % 32 * 16 + row // 32 % 4 * 4 + place % 4
    byte = tl.load(address_of(parts[SCALES], matrix, row, place))
    outer = load_scalar(parts[OUTER_SCALES], matrix, settings, ARCH)
    scale = decode(byte, "float8_e4m3fn", ARCH).to(tl.float32)
    if settings[FLAGS] & DIVIDE:
        scale = tl.div_rn(scale, outer)
    else:
        scale *= outer
    if settings[FLAGS] & HIGH_FIRST:
        word = word >> 4 & 0x0F0F0F0F | (word & 0x0F0F0F0F) << 4
    return tiny_e2m1(word, lanes() * 4) * 2.0**126 * scale


@triton.jit
def _difference(codes: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    return from_bits(codes | 0x4B000000) - from_bits(zeros | 0x4B000000)


@triton.jit
def awq(
    parts: tl.tuple, cell: tl.tuple, settings: tl.tuple, FORM: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    matrix, row, rows, octet = cell
    group, shifts = quotient(row, settings[GROUP]), lanes() // 2 * 4 + lanes() % 2 * 16
    codes = load_bits(address_of(parts[CODES], matrix, rows, octet), 4)
    zeros = tl.full(octet.shape, 0x88888888, tl.uint32)
    if is_given(parts[ZEROS]):
        zeros = load_bits(address_of(parts[ZEROS], matrix, group, octet), 4)
    if FORM.layout == "general":
        address = address_of(parts[SCALES], matrix, group, columns_of(octet, settings))
        scales = load_scales(parts[SCALES], address, ARCH)
    else:
        address = address_of(parts[SCALES], matrix, group, octet * 8)
        scales = load_scales(parts[SCALES], address, ARCH, "row")
    return _difference(codes >> shifts & 15, zeros >> shifts & 15) * scales


@triton.jit
def _load_octet(
    words: tl.tensor,
    stride: tl.tensor,
    octet: tl.tensor,
    bits: tl.tensor,
    FORM: tl.constexpr,
    ALONG: tl.constexpr,
) -> tl.tensor:
    """A whole octet of a stream, in the low bits of a word."""
    if FORM.four_bits:
        whole = load_bits(words + octet * stride, 4, ALONG)
    else:
        byte = octet * bits
        shift = byte % 4 * 8
        first = load_bits(words + byte // 4 * stride, 4, ALONG).to(tl.uint64)
        last = load_bits(words + (byte + bits - 1) // 4 * stride, 4, ALONG).to(tl.uint64)
        whole = (first | last << 32) >> shift
        # The only width whose octets can touch three words.
        if ALONG is None:
            middle = load_if(bits == 7, words + (byte // 4 + 1) * stride, 4).to(tl.uint64)
            three = (first | middle << 32) >> shift | last << 32 << 32 - shift
            whole = tl.where(bits == 7, three, whole)
        elif bits == 7:
            middle = load_bits(words + (byte // 4 + 1) * stride, 4, ALONG).to(tl.uint64)
            whole = (first | middle << 32) >> shift | last << 32 << 32 - shift
    return whole


@triton.jit
def _fields(whole: tl.tensor, numbers: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Some fields of an octet, in the low bits."""
    if whole.dtype == tl.uint32:
        fields = whole >> numbers * bits
    else:
        halves = tl.where(numbers < 4, whole.to(tl.uint32), (whole >> 4 * bits).to(tl.uint32))
        fields = halves >> numbers % 4 * bits
    return fields


@triton.jit
def _load_field(
    given: tl.tensor,
    words: tl.tensor,
    stride: tl.tensor,
    index: tl.tensor,
    bits: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """One field of a stream, in the low bits. No word past it is read."""
    bit = as_offset(index, stride) * bits
    first = load_if(given, words + (bit >> 5) * stride, 4)
    if not FORM.four_bits:
        last = load_if(given, words + (bit + bits - 1 >> 5) * stride, 4)
        first = first.to(tl.uint64) | last.to(tl.uint64) << 32
    return (first >> (bit & 31).to(first.dtype)).to(tl.uint32)


@triton.jit
def _groups(parts: tl.tuple, cell: tl.tuple, settings: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    matrix, _, _, octet = cell
    columns = columns_of(octet, settings) if FORM.layout == "general" else octet * 8 + lanes()
    if FORM.indexed:
        address = address_of(parts[TABLE], matrix, 0, columns)
        if parts[TABLE][DTYPE] == code_of("int64"):
            wide = load_bits(address, 8).to(tl.int64, bitcast=True)
            index = tl.minimum(tl.maximum(wide, 0), settings[GROUPS]).to(tl.int32)
        else:
            index = load_bits(address, 4).to(tl.int32, bitcast=True)
        groups = tl.minimum(tl.maximum(index, 0).to(tl.uint32), settings[GROUPS] - 1)
    elif FORM.layout == "general":
        multiplier, shift = settings[GROUP_IN_ELEMENTS]
        groups = divide(columns.to(tl.uint64), multiplier, shift).to(tl.int64)
    else:
        groups = quotient(octet, settings[GROUP])
    return groups


@triton.jit
def stream(
    parts: tl.tuple, cell: tl.tuple, settings: tl.tuple, FORM: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """GPTQ and pack-quantized. A cell of eight rows has its words and scales in vectors."""
    bits = tl.full((), 4, tl.uint32) if FORM.four_bits else settings[BITS]
    matrix, row, _, octet = cell
    ALONG: tl.constexpr = None if FORM.layout == "rows" or FORM.layout == "general" else "column"
    words, stride = row_of(parts[CODES], matrix, row), parts[CODES][COLUMN_STRIDE]
    if FORM.layout == "general":
        codes = _load_field(True, words, stride, columns_of(octet, settings), bits, FORM)
    else:
        codes = _load_octet(words, stride, octet, bits, FORM, ALONG)

    # Words are taken apart after the branches, across which each field would need a register.
    groups = _groups(parts, cell, settings, FORM)
    has_zeros = is_given(parts[ZEROS])
    column, down = address_of(parts[ZEROS], matrix, 0, groups), parts[ZEROS][ROW_STRIDE]
    added = tl.where(has_zeros, settings[FLAGS] // ZERO_PLUS_ONE % 2, 1 << bits - 1)
    if ALONG is None:
        zeros = _load_field(has_zeros, column, down, row, bits, FORM)
    else:
        zeros = tl.zeros(groups.shape, codes.dtype)
        if has_zeros:
            zeros = _load_octet(column, down, row // 8, bits, FORM, None)
    address = address_of(parts[SCALES], matrix, row, groups)
    if FORM.indexed and ALONG is not None:  # only GPTQ's usual dtype, to spare 64 registers
        scales = decode(load_bits(address, 2, ALONG), "float16", ARCH).to(tl.float32)
    else:
        scales = load_scales(parts[SCALES], address, ARCH, ALONG)

    if FORM.layout != "general":
        codes = _fields(codes, lanes(), bits)
    if ALONG is not None:
        zeros = _fields(zeros, lanes()[:, :, None], bits)
    mask = (1 << bits) - 1
    return _difference(codes & mask, zeros + added & mask) * scales
