"""The formats whose scales lie in other tensors. Each function gives the float32 values of a cell.

Unless the form is `aligned`, a tensor may have any strides, and a row may end inside an octet.
"""

import triton
import triton.language as tl

from ..conversions import bits_type, code_of, count_of, decode, from_bits, width_of
from ..facts import dtypes
from ..facts.arguments import Matrices, PackedWeight
from ..indexing import divide, quotient
from .operands import (
    Cell,
    address_of,
    as_offset,
    columns_of,
    has_flag,
    is_given,
    lanes,
    load_bits,
    load_if,
    load_scalar,
    load_scales,
    read_bytes,
    row_of,
    tiny_e2m1,
)

_QUANTIZED, _SCALES = tl.constexpr(dtypes.QUANTIZED), tl.constexpr(dtypes.SCALES)
_ZERO_POINTS = tl.constexpr(dtypes.ZERO_POINTS)


@triton.jit
def plain(weight: PackedWeight, cell: Cell, FORM: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """GGUF's ordinary floats, given as such or as bytes."""
    matrix, row, _, octet = cell
    data = weight.codes
    WIDTH: tl.constexpr = width_of(FORM.floats)
    if not FORM.aligned:
        in_bytes = data.dtype == code_of("uint8")
        column = columns_of(octet, weight) * tl.where(in_bytes, WIDTH, 1)
        step = tl.where(in_bytes, data.column_stride, 1)
        bits = read_bytes(address_of(data, matrix, row, column), step, 0, WIDTH)
    else:
        bits = load_bits(row_of(data, matrix, row) + octet * 8 * WIDTH, WIDTH, "row")
    return decode(bits.to(bits_type(FORM.floats)), tl.constexpr(FORM.floats), ARCH).to(tl.float32)


@triton.jit
def _flat_floats(part: Matrices, index: tl.tensor) -> tl.tensor:
    return from_bits(load_bits(part.address + index * part.column_stride, 4))


@triton.jit
def bnb4(weight: PackedWeight, cell: Cell, FORM: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    _, row, _, octet = cell
    if not FORM.aligned:
        byte = load_bits(weight.codes.address + (columns_of(octet, weight) >> 1), 1)
        levels = (byte.to(tl.uint32) >> (lanes() ^ 1) % 2 * 4 & 15) * weight.table.column_stride
    else:
        if FORM.looks_up:  # blocks run on from row to row
            octet += row * (weight.codes.row_stride // 4)
        levels = (load_bits(weight.codes.address + octet * 4, 4) >> (lanes() ^ 1) * 4 & 15) * 4
    block = quotient(octet, weight.group)
    absmax = weight.scales.address + block * weight.scales.column_stride
    if FORM.nested:
        byte_scale, outer = tl.load(absmax), _flat_floats(weight.outer_scales, block // 256)
        offset = load_scalar(weight.zeros, 0, weight, ARCH)
        scale = _flat_floats(weight.scale_table, byte_scale.to(tl.uint32)) * outer + offset
    else:
        scale = load_scales(weight.scales, absmax, ARCH)
    return from_bits(load_bits(weight.table.address + levels, 4)) * scale


@triton.jit
def _nibble_word(
    weight: PackedWeight, cell: Cell, OCTETS: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """The four bytes of an octet, in blocks of OCTETS."""
    matrix, _, rows, octet = cell
    codes = weight.codes
    block = row_of(codes, matrix, rows) + octet // OCTETS * weight.block_stride
    if not FORM.aligned:
        word = read_bytes(block, codes.column_stride, octet % OCTETS * 4, 4)
    else:
        word = load_bits(block + octet % OCTETS * 4, 4)
    return word


@triton.jit
def mxfp4(weight: PackedWeight, cell: Cell, FORM: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    matrix, _, rows, octet = cell
    word = _nibble_word(weight, cell, 4, FORM)
    scale = load_bits(address_of(weight.scales, matrix, rows, octet // 4), 1)
    return tiny_e2m1(word, lanes() * 4) * 2.0**126 * decode(scale, "float8_e8m0fnu", ARCH)


@triton.jit
def swizzled_place(weight: PackedWeight, row: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Among NVFP4's scales in tiles of 128 x 4. Their row stride is zero."""
    tile = row // 128 * ((weight.groups + 3) // 4) + group // 4
    return tile * 512 + row % 32 * 16 + row // 32 % 4 * 4 + group % 4


@triton.jit
def nvfp4(weight: PackedWeight, cell: Cell, FORM: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    matrix, row, _, octet = cell
    word = _nibble_word(weight, cell, 2, FORM)
    place = octet // 2
    if has_flag(weight, "SWIZZLED"):
        place = swizzled_place(weight, row, place)
    byte = tl.load(address_of(weight.scales, matrix, row, place))
    outer = load_scalar(weight.outer_scales, matrix, weight, ARCH)
    scale = decode(byte, "float8_e4m3fn", ARCH).to(tl.float32)
    if has_flag(weight, "DIVIDE"):
        scale = tl.div_rn(scale, outer)
    else:
        scale *= outer
    if has_flag(weight, "HIGH_FIRST"):
        word = word >> 4 & 0x0F0F0F0F | (word & 0x0F0F0F0F) << 4
    return tiny_e2m1(word, lanes() * 4) * 2.0**126 * scale


@triton.jit
def _difference(codes: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    return from_bits(codes | 0x4B000000) - from_bits(zeros | 0x4B000000)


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
    if FORM.bits == 4:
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
    if FORM.bits != 4:
        last = load_if(given, words + (bit + bits - 1 >> 5) * stride, 4)
        first = first.to(tl.uint64) | last.to(tl.uint64) << 32
    return (first >> (bit & 31).to(first.dtype)).to(tl.uint32)


@triton.jit
def _groups(weight: PackedWeight, cell: Cell, FORM: tl.constexpr) -> tl.tensor:
    matrix, _, _, octet = cell
    columns = columns_of(octet, weight) if not FORM.aligned else octet * 8 + lanes()
    if FORM.indexed:
        address = address_of(weight.table, matrix, 0, columns)
        if weight.table.dtype == code_of("int64"):
            wide = load_bits(address, 8).to(tl.int64, bitcast=True)
            index = tl.minimum(tl.maximum(wide, 0), weight.groups).to(tl.int32)
        else:
            index = load_bits(address, 4).to(tl.int32, bitcast=True)
        groups = tl.minimum(tl.maximum(index, 0).to(tl.uint32), weight.groups - 1)
    elif not FORM.aligned:
        multiplier, shift = weight.group_in_elements
        groups = divide(columns.to(tl.uint64), multiplier, shift).to(tl.int64)
    else:
        groups = quotient(octet, weight.group)
    return groups


@triton.jit
def place_in_word(index: tl.tensor) -> tl.tensor:
    """AWQ puts the even ones of eight nibbles first."""
    return index // 2 + index % 2 * 4


@triton.jit
def stream(weight: PackedWeight, cell: Cell, FORM: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """GPTQ and pack-quantized. A cell of eight rows has its words and scales in vectors."""
    bits = tl.full((), 4, tl.uint32) if FORM.bits == 4 else weight.bits
    matrix, row, _, octet = cell
    ALONG: tl.constexpr = None if FORM.rows == 1 else "column"
    words, stride = row_of(weight.codes, matrix, row), weight.codes.column_stride
    place = row
    if FORM.packs_rows:
        place = row // 8 * 8 + place_in_word(row % 8)
        words = address_of(weight.codes, matrix, 0, columns_of(octet, weight))
        codes = _load_field(
            tl.full((), 1, tl.int1), words, weight.codes.row_stride, place, bits, FORM
        )
    elif not FORM.aligned:
        codes = _load_field(
            tl.full((), 1, tl.int1), words, stride, columns_of(octet, weight), bits, FORM
        )
    else:
        codes = _load_octet(words, stride, octet, bits, FORM, ALONG)

    # Words are taken apart after the branches, across which each field would need a register.
    groups = _groups(weight, cell, FORM)
    has_zeros = is_given(weight.zeros)
    column, down = address_of(weight.zeros, matrix, 0, groups), weight.zeros.row_stride
    added = tl.where(has_zeros, has_flag(weight, "ZERO_PLUS_ONE").to(tl.uint32), 1 << bits - 1)
    if ALONG is None:
        zeros = _load_field(has_zeros, column, down, place, bits, FORM)
    else:
        zeros = tl.zeros(groups.shape, codes.dtype)
        if has_zeros:
            zeros = _load_octet(column, down, row // 8, bits, FORM, None)
    address = address_of(weight.scales, matrix, row, groups)
    if FORM.indexed and ALONG is not None:  # only GPTQ's usual dtype, to spare 64 registers
        scales = decode(load_bits(address, 2, ALONG), "float16", ARCH).to(tl.float32)
    else:
        scales = load_scales(weight.scales, address, ARCH, ALONG)

    if FORM.aligned:
        codes = _fields(codes, lanes(), bits)
    if ALONG is not None:
        zeros = _fields(zeros, lanes()[:, :, None], bits)
    mask = (1 << bits) - 1
    return _difference(codes & mask, zeros + added & mask) * scales


@triton.jit
def mlx(weight: PackedWeight, cell: Cell, FORM: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    bits = tl.full((), 4, tl.uint32) if FORM.bits == 4 else weight.bits
    matrix, row, _, octet = cell
    words, stride = row_of(weight.codes, matrix, row), weight.codes.column_stride
    if FORM.aligned:
        codes = _fields(_load_octet(words, stride, octet, bits, FORM, None), lanes(), bits)
    else:
        always = tl.full((), 1, tl.int1)
        codes = _load_field(always, words, stride, columns_of(octet, weight), bits, FORM)
    groups = _groups(weight, cell, FORM)
    scales = load_scales(weight.scales, address_of(weight.scales, matrix, row, groups), ARCH)
    biases = load_scales(weight.zeros, address_of(weight.zeros, matrix, row, groups), ARCH)
    return (codes & (1 << bits) - 1).to(tl.float32) * scales + biases


@triton.jit
def awq(weight: PackedWeight, cell: Cell, FORM: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """If aligned, the weight comes transposed, so that an octet is one word."""
    if FORM.aligned:
        matrix, row, rows, octet = cell
        group, shifts = quotient(row, weight.group), place_in_word(lanes()) * 4
        codes = load_bits(address_of(weight.codes, matrix, rows, octet), 4)
        zeros = tl.full(octet.shape, 0x88888888, tl.uint32)
        if is_given(weight.zeros):
            zeros = load_bits(address_of(weight.zeros, matrix, group, octet), 4)
        address = address_of(weight.scales, matrix, group, octet * 8)
        scales = load_scales(weight.scales, address, ARCH, "row")
        values = _difference(codes >> shifts & 15, zeros >> shifts & 15) * scales
    else:
        values = stream(weight, cell, FORM, ARCH)
    return values


@triton.jit
def _load_any(
    part: Matrices, address: tl.tensor, DTYPES: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """As float32, or zeros if the part is absent."""
    values = tl.zeros(address.shape, tl.float32)
    for at in tl.static_range(count_of(DTYPES)):
        if part.dtype == code_of(DTYPES[at]):
            bits = load_bits(address, width_of(DTYPES[at]))
            values = decode(bits, tl.constexpr(DTYPES[at]), ARCH).to(tl.float32)
    return values


@triton.jit
def affine(weight: PackedWeight, cell: Cell, FORM: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """For an embedding's rows. It is never `aligned`."""
    matrix, row, _, octet = cell
    codes, scales, zeros = weight.codes, weight.scales, weight.zeros
    block, group = quotient(row, weight.row_group), _groups(weight, cell, FORM)
    q = _load_any(
        codes, address_of(codes, matrix, row, columns_of(octet, weight)), _QUANTIZED, ARCH
    )
    zero = _load_any(zeros, address_of(zeros, matrix, block, group), _ZERO_POINTS, ARCH)
    return (q - zero) * _load_any(scales, address_of(scales, matrix, block, group), _SCALES, ARCH)
