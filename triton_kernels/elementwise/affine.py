"""`(x - zero) * scale` for scale_mul and dequantize; where X is None, its inverse for quantize.

A thread works on vectors of LANES neighbouring elements, 16 bytes of the wider of `x` and `out`.
"""

import triton
import triton.language as tl

from ..conversions import decode, decode_as, encode
from ..facts.arguments import Parameter, Space, Target
from ..indexing import for_each_row, load_vectors, locate, vector_pointers
from .parameters import load_parameters
from .quantizing import store_quantized


@triton.jit
def _part_of(values: tl.tensor, PART: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """Along the first axis. Each thread keeps some of its own vectors."""
    if PARTS > 1:
        halves = tl.reshape(values, (2, values.shape[0] // 2, values.shape[1]))
        values = _part_of(tl.split(halves.permute(1, 2, 0))[PART % 2], PART // 2, PARTS // 2)
    return values


@triton.jit
def _store(
    out: tl.tensor,
    out_at: tl.tensor,
    inside: tl.tensor,
    bits: tl.tensor,
    parameters: tl.tuple,
    target: Target,
    X: tl.constexpr,
    RESULT: tl.constexpr,
    PARTS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A thread's vectors are stored in PARTS, one after another, so as to need fewer registers."""
    LANES: tl.constexpr = bits.shape[1]
    for part in tl.static_range(PARTS):
        factors = [_part_of(values, part, PARTS) for values in parameters]
        source = _part_of(bits, part, PARTS)
        at = _part_of(out_at[:, None], part, PARTS).reshape(source.shape[0])
        pointers, mask = vector_pointers(out, at, LANES), _part_of(inside[:, None], part, PARTS)
        if X is not None:
            values = decode_as(source, X, factors[0].dtype, ARCH)
            tl.store(pointers, encode((values - factors[1]) * factors[0], RESULT, ARCH), mask)
        else:
            store_quantized(pointers, mask, source, factors, factors[3], target, ARCH)


@triton.jit
def affine_runs(
    out: tl.tensor,
    x: tl.tensor,
    space: Space,
    scale: Parameter,
    zero: Parameter,
    target: Target,
    STRADDLES: tl.constexpr,
    EVICTION: tl.constexpr,
    GATHERS: tl.constexpr,
    PARTS: tl.constexpr,
    X: tl.constexpr,
    RESULT: tl.constexpr,
    SCALES: tl.constexpr,
    ZEROS: tl.constexpr,
    LANES: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One scale per run of elements. With STRADDLES, a run may end inside a vector.

    With one lane this handles any strides and any alignment.
    """
    dims, begin, end = space
    start, steps = begin + tl.program_id(0) * VECTORS * LANES, tl.arange(0, VECTORS) * LANES
    index = tl.minimum(start + steps, end - LANES)  # keeps every load in bounds without a mask
    out_at, x_at, scale_at, zero_at, left_in_run = locate(index, dims)
    bits = load_vectors(x, x_at, dims[0].x, LANES, GATHERS)
    first = load_parameters(
        scale, zero, scale_at, zero_at, target, X is None, SCALES, ZEROS, ARCH, EVICTION
    )
    parameters = [values[:, None] for values in first]
    if STRADDLES:
        _, _, scale_at, zero_at, _ = locate(index + (LANES - 1), dims)
        following = load_parameters(
            scale, zero, scale_at, zero_at, target, X is None, SCALES, ZEROS, ARCH, EVICTION
        )
        in_first_run = tl.arange(0, LANES)[None, :] < left_in_run[:, None]
        parameters = []
        for at in tl.static_range(len(first)):
            parameters += [tl.where(in_first_run, first[at][:, None], following[at][:, None])]
    _store(out, out_at, start + steps < end, bits, parameters, target, X, RESULT, PARTS, ARCH)


@triton.jit
def affine_columns(
    out: tl.tensor,
    x: tl.tensor,
    space: Space,
    scale: Parameter,
    zero: Parameter,
    target: Target,
    period: tl.tensor,
    repeats: tl.tensor,
    out_step: tl.tensor,
    x_step: tl.tensor,
    EVICTION: tl.constexpr,
    GATHERS: tl.constexpr,
    PARTS: tl.constexpr,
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

    A period may span several rows of the tensor, which is what aligns rows of odd length. Only
    to quantize may `repeats` exceed ROWS: dequantizing gains nothing from a loop.
    """
    dims, begin, end = space
    tiles_per_period = tl.cdiv(period, VECTORS * LANES)
    band_begin = begin + tl.program_id(0) // tiles_per_period * repeats * period
    first_column = tl.program_id(0) % tiles_per_period * (VECTORS * LANES)
    column = first_column + tl.arange(0, VECTORS) * LANES
    wanted = tl.where(column < period, band_begin + column, end)
    out_at, x_at, _, _, _ = locate(tl.minimum(wanted, end - LANES), dims)

    # Rows and vectors share an axis, so that Triton gives neighbouring vectors to a warp.
    row = tl.arange(0, ROWS * VECTORS) // VECTORS
    left = for_each_row(end - wanted, ROWS)
    inside = (row < repeats) & (row * period < left)
    x_at = for_each_row(x_at, ROWS) + row * x_step
    bits = load_vectors(x, x_at, dims[0].x, LANES, GATHERS, inside)

    elements = tl.minimum(band_begin + first_column + tl.arange(0, VECTORS * LANES), end - 1)
    _, _, scale_at, zero_at, _ = locate(elements, dims)
    parameters = load_parameters(
        scale, zero, scale_at, zero_at, target, X is None, SCALES, ZEROS, ARCH, EVICTION
    )
    parameters = [for_each_row(values, ROWS).reshape(bits.shape) for values in parameters]
    out_at = for_each_row(out_at, ROWS) + row * out_step
    if X is not None:
        _store(out, out_at, inside, bits, parameters, target, X, RESULT, PARTS, ARCH)
    else:
        done = 0
        while done < repeats:
            done += ROWS
            has_next = (row + done < repeats) & ((row + done) * period < left)
            ahead = load_vectors(x, x_at + done * x_step, dims[0].x, LANES, GATHERS, has_next)
            _store(out, out_at, inside, bits, parameters, target, X, RESULT, PARTS, ARCH)
            bits, inside, out_at = ahead, has_next, out_at + ROWS * out_step


@triton.jit
def affine_paired(
    out: tl.tensor,
    x: tl.tensor,
    space: Space,
    scale: tl.tensor,
    X: tl.constexpr,
    SCALE_DTYPE: tl.constexpr,
    LANES: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A scale tensor that is as much traffic as `x`, and so is read in vectors too."""
    dims, begin, end = space
    wanted = begin + (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)) * LANES
    index = tl.minimum(wanted, end - LANES)
    out_at, x_at, scale_at, _, _ = locate(index, dims)
    bits = tl.load(vector_pointers(x, x_at, LANES))
    scale_bits = tl.load(vector_pointers(scale, scale_at, LANES))
    result = decode(bits, X, ARCH).to(tl.float32) * decode(scale_bits, SCALE_DTYPE, ARCH).to(
        tl.float32
    )
    targets = vector_pointers(out, out_at, LANES)
    tl.store(targets, encode(result, X, ARCH), mask=(wanted < end)[:, None])
