"""`(x - zero) * scale`: the kernels behind scale_mul and every dequantize op.

A thread works on vectors of LANES neighbouring elements, 16 bytes of the wider of `x` and `out`.
`scale` and `zero` are each (address, dtype code, value); the value stands in for a missing tensor.
Their dtypes are looked at when the kernel runs: they are little traffic, and would otherwise
multiply the number of variants.
"""

import triton
import triton.language as tl

from .conversions import bits_type, code_of, decode, encode
from .indexing import locate, vector_pointers


@triton.jit
def _load_parameter(
    parameter: tl.tuple, offsets: tl.tensor, DTYPES: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    address, code, constant = parameter
    values = tl.broadcast_to(constant, offsets.shape)
    for choice in tl.static_range(len(DTYPES)):
        if code == code_of(DTYPES[choice]):
            bits = tl.load(address.to(tl.pointer_type(bits_type(DTYPES[choice]))) + offsets)
            values = decode(bits, tl.constexpr(DTYPES[choice]), ARCH).to(constant.dtype)
    return values


@triton.jit
def _apply(
    bits: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    X: tl.constexpr,
    RESULT: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    return encode((decode(bits, X, ARCH).to(scales.dtype) - zeros) * scales, RESULT, ARCH)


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
    ARCH: tl.constexpr,
) -> None:
    """One scale per run of elements. With `straddles`, a run may end inside a vector.

    With one lane this handles any strides and any alignment.
    """
    wanted = begin + (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)) * LANES
    index = tl.minimum(wanted, end - LANES)  # keeps every load in bounds without a mask
    out_at, x_at, scale_at, zero_at, left_in_run = locate(index, dims)
    bits = tl.load(vector_pointers(x, x_at, LANES))
    scales = _load_parameter(scale, scale_at, SCALES, ARCH)[:, None]
    zeros = _load_parameter(zero, zero_at, ZEROS, ARCH)[:, None]
    targets = vector_pointers(out, out_at, LANES)
    inside = (wanted < end)[:, None]
    if LANES > 1 and straddles:
        _, _, scale_at, zero_at, _ = locate(index + (LANES - 1), dims)
        next_scales = _load_parameter(scale, scale_at, SCALES, ARCH)[:, None]
        next_zeros = _load_parameter(zero, zero_at, ZEROS, ARCH)[:, None]
        in_first_run = tl.arange(0, LANES)[None, :] < left_in_run[:, None]
        each_scale = tl.where(in_first_run, scales, next_scales)
        each_zero = tl.where(in_first_run, zeros, next_zeros)
        tl.store(targets, _apply(bits, each_scale, each_zero, X, RESULT, ARCH), mask=inside)
    else:
        tl.store(targets, _apply(bits, scales, zeros, X, RESULT, ARCH), mask=inside)


@triton.jit
def _for_each_row(values: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.broadcast_to(values[None, :], (ROWS, values.shape[0])).reshape(ROWS * values.shape[0])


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
    ARCH: tl.constexpr,
) -> None:
    """A scale per element, loaded once and used on `repeats` rows that lie `period` apart.

    A period may span several rows of the tensor, which is what aligns rows of odd length.
    """
    tiles_per_period = tl.cdiv(period, VECTORS * LANES)
    band_begin = begin + tl.program_id(0) // tiles_per_period * repeats * period
    first_column = tl.program_id(0) % tiles_per_period * (VECTORS * LANES)
    column = first_column + tl.arange(0, VECTORS) * LANES
    wanted = tl.where(column < period, band_begin + column, end)
    out_at, x_at, _, _, _ = locate(tl.minimum(wanted, end - LANES), dims)

    # Rows and vectors share an axis, so that Triton gives neighbouring vectors to a warp.
    row = tl.arange(0, ROWS * VECTORS) // VECTORS
    inside = ((row < repeats) & (row * period < _for_each_row(end - wanted, ROWS)))[:, None]
    bits = tl.load(vector_pointers(x, _for_each_row(x_at, ROWS) + row * x_step, LANES), mask=inside)

    elements = tl.minimum(band_begin + first_column + tl.arange(0, VECTORS * LANES), end - 1)
    _, _, scale_at, zero_at, _ = locate(elements, dims)
    scales = _for_each_row(_load_parameter(scale, scale_at, SCALES, ARCH), ROWS).reshape(bits.shape)
    zeros = _for_each_row(_load_parameter(zero, zero_at, ZEROS, ARCH), ROWS).reshape(bits.shape)
    targets = vector_pointers(out, _for_each_row(out_at, ROWS) + row * out_step, LANES)
    tl.store(targets, _apply(bits, scales, zeros, X, RESULT, ARCH), mask=inside)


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
    ARCH: tl.constexpr,
) -> None:
    """A scale tensor that is as much traffic as `x`, and so is read in vectors too."""
    wanted = begin + (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)) * LANES
    index = tl.minimum(wanted, end - LANES)
    out_at, x_at, scale_at, _, _ = locate(index, dims)
    bits = tl.load(vector_pointers(x, x_at, LANES))
    scale_bits = tl.load(vector_pointers(scale, scale_at, LANES))
    result = decode(bits, X, ARCH).to(COMPUTE) * decode(scale_bits, SCALE_DTYPE, ARCH).to(COMPUTE)
    targets = vector_pointers(out, out_at, LANES)
    tl.store(targets, encode(result, RESULT, ARCH), mask=(wanted < end)[:, None])
