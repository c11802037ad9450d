"""`(x - zero) * scale`: the kernels behind scale_mul and every dequantize op.

A thread works on vectors of LANES neighbouring elements, 16 bytes of the wider of `x` and `out`.
`scale` and `zero` are each (address, dtype code, value); the value stands in for a missing tensor.
Their dtypes are looked at when the kernel runs: they are little traffic, and would otherwise
multiply the number of variants.
"""

import triton
import triton.language as tl

from .conversions import bits_type, code_of, decode, encode
from .indexing import INPUT, OUT, SCALE, ZERO, left_in_block, offset_of, vector_pointers


@triton.jit
def _load_parameter(parameter: tl.tuple, offsets: tl.tensor, DTYPES: tl.constexpr) -> tl.tensor:
    address, code, constant = parameter
    values = tl.broadcast_to(constant, offsets.shape)
    for choice in tl.static_range(len(DTYPES)):
        if code == code_of(DTYPES[choice]):
            bits = tl.load(address.to(tl.pointer_type(bits_type(DTYPES[choice]))) + offsets)
            values = decode(bits, tl.constexpr(DTYPES[choice])).to(constant.dtype)
    return values


@triton.jit
def _apply(
    bits: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    X: tl.constexpr,
    RESULT: tl.constexpr,
    NATIVE_BF16: tl.constexpr,
) -> tl.tensor:
    return encode((decode(bits, X).to(scales.dtype) - zeros) * scales, RESULT, NATIVE_BF16)


@triton.jit
def affine_runs(
    out: tl.tensor,
    x: tl.tensor,
    dims: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tuple,
    zero: tl.tuple,
    straddles: tl.tensor,
    X: tl.constexpr,
    RESULT: tl.constexpr,
    SCALES: tl.constexpr,
    ZEROS: tl.constexpr,
    LANES: tl.constexpr,
    VECTORS: tl.constexpr,
    NATIVE_BF16: tl.constexpr,
) -> None:
    """One scale per run of elements. With `straddles`, a run may end inside a vector.

    With one lane this handles any strides and any alignment.
    """
    wanted = begin + (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)) * LANES
    index = tl.minimum(wanted, end - LANES)  # keeps every load in bounds without a mask
    bits = tl.load(vector_pointers(x, offset_of(index, dims, INPUT), LANES))
    scales = _load_parameter(scale, offset_of(index, dims, SCALE), SCALES)[:, None]
    zeros = _load_parameter(zero, offset_of(index, dims, ZERO), ZEROS)[:, None]
    targets = vector_pointers(out, offset_of(index, dims, OUT), LANES)
    inside = (wanted < end)[:, None]
    if LANES > 1 and straddles:
        last = index + (LANES - 1)
        next_scales = _load_parameter(scale, offset_of(last, dims, SCALE), SCALES)[:, None]
        next_zeros = _load_parameter(zero, offset_of(last, dims, ZERO), ZEROS)[:, None]
        in_first_run = tl.arange(0, LANES)[None, :] < left_in_block(index, dims)[:, None]
        each_scale = tl.where(in_first_run, scales, next_scales)
        each_zero = tl.where(in_first_run, zeros, next_zeros)
        tl.store(targets, _apply(bits, each_scale, each_zero, X, RESULT, NATIVE_BF16), mask=inside)
    else:
        tl.store(targets, _apply(bits, scales, zeros, X, RESULT, NATIVE_BF16), mask=inside)


@triton.jit
def affine_columns(
    out: tl.tensor,
    x: tl.tensor,
    dims: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tuple,
    zero: tl.tuple,
    period: tl.tensor,
    repeats: tl.tensor,
    out_step: tl.tensor,
    x_step: tl.tensor,
    X: tl.constexpr,
    RESULT: tl.constexpr,
    SCALES: tl.constexpr,
    ZEROS: tl.constexpr,
    LANES: tl.constexpr,
    VECTORS: tl.constexpr,
    ROWS: tl.constexpr,
    NATIVE_BF16: tl.constexpr,
) -> None:
    """A scale per element, loaded once and used on `repeats` rows that lie `period` apart.

    A period may span several rows of the tensor, which is what aligns rows of odd length.
    """
    tiles_per_period = tl.cdiv(period, VECTORS * LANES)
    band = tl.program_id(0) // tiles_per_period
    column = (tl.program_id(0) % tiles_per_period * VECTORS + tl.arange(0, VECTORS)) * LANES
    band_begin = begin + band * repeats * period
    wanted = tl.where(column < period, band_begin + column, end)
    index = tl.minimum(wanted, end - LANES)
    x_offsets = offset_of(index, dims, INPUT)
    out_offsets = offset_of(index, dims, OUT)

    elements = band_begin + tl.program_id(0) % tiles_per_period * (VECTORS * LANES)
    elements = tl.minimum(elements + tl.arange(0, VECTORS * LANES), end - 1)
    scales = _load_parameter(scale, offset_of(elements, dims, SCALE), SCALES)
    zeros = _load_parameter(zero, offset_of(elements, dims, ZERO), ZEROS)
    scales = tl.reshape(scales, (VECTORS, LANES))
    zeros = tl.reshape(zeros, (VECTORS, LANES))

    done = repeats * 0
    while done < repeats:
        loaded = ()
        for ahead in tl.static_range(ROWS):  # every load is issued before the first is used
            row = done + ahead
            inside = ((row < repeats) & (row * period < end - wanted))[:, None]
            bits = tl.load(vector_pointers(x, x_offsets + row * x_step, LANES), mask=inside)
            loaded += ((bits, inside),)
        for ahead in tl.static_range(ROWS):
            bits, inside = loaded[ahead]
            targets = vector_pointers(out, out_offsets + (done + ahead) * out_step, LANES)
            tl.store(targets, _apply(bits, scales, zeros, X, RESULT, NATIVE_BF16), mask=inside)
        done += ROWS


@triton.jit
def affine_paired(
    out: tl.tensor,
    x: tl.tensor,
    dims: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    X: tl.constexpr,
    RESULT: tl.constexpr,
    SCALE_DTYPE: tl.constexpr,
    COMPUTE: tl.constexpr,
    LANES: tl.constexpr,
    VECTORS: tl.constexpr,
    NATIVE_BF16: tl.constexpr,
) -> None:
    """A scale tensor that is as much traffic as `x`, and so is read in vectors too."""
    wanted = begin + (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)) * LANES
    index = tl.minimum(wanted, end - LANES)
    bits = tl.load(vector_pointers(x, offset_of(index, dims, INPUT), LANES))
    scale_bits = tl.load(vector_pointers(scale, offset_of(index, dims, SCALE), LANES))
    result = decode(bits, X).to(COMPUTE) * decode(scale_bits, SCALE_DTYPE).to(COMPUTE)
    targets = vector_pointers(out, offset_of(index, dims, OUT), LANES)
    tl.store(targets, encode(result, RESULT, NATIVE_BF16), mask=(wanted < end)[:, None])
