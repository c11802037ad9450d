"""The encoders of GGUF's blocks. `out` has each row's block, and `AT` where its fields start."""

import triton
import triton.language as tl

from ..conversions import count_of, decode, encode, from_bits
from ..facts.encoders import GRID
from .steps import bits_of, clamped, ends_of, inverse, keys_of, nearest, over, size_of

_GRID = tl.constexpr(float(GRID))


@triton.jit
def _put_half(
    out: tl.tensor,
    values: tl.tensor,
    is_finite: tl.tensor,
    is_inside: tl.tensor,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Stores a scale, or NaN, and returns what it was rounded to."""
    bits = encode(values, "float16", ARCH)
    tl.store(
        out.to(tl.pointer_type(tl.uint16)),
        tl.where(is_finite, bits, 0x7FFF).to(tl.uint16),
        is_inside,
    )
    return decode(bits, "float16", ARCH).to(tl.float32)


@triton.jit
def _put_planes(
    out: tl.tensor, codes: tl.tensor, is_inside: tl.tensor, BITS: tl.constexpr, RUN: tl.constexpr
) -> None:
    """A run of bytes holds its first RUN codes in the lowest bits of each, and the next above."""
    ROWS: tl.constexpr = codes.shape[0]
    FIELDS: tl.constexpr = 8 // BITS
    COUNT: tl.constexpr = codes.shape[1] // FIELDS
    fields = tl.reshape(codes & ((1 << BITS) - 1), (ROWS * COUNT // RUN, FIELDS, RUN))
    joined = tl.sum(fields << (tl.arange(0, FIELDS) * BITS)[None, :, None], 1)
    halves = tl.sum(tl.reshape(joined, (ROWS, COUNT // 2, 2)) << 8 * tl.arange(0, 2), 2)
    targets = out.to(tl.pointer_type(tl.uint16)) + tl.arange(0, COUNT // 2)[None, :]
    tl.store(targets, halves.to(tl.uint16), is_inside)


@triton.jit
def plain(
    out: tl.tensor,
    values: tl.tensor,
    keys: tl.tuple,
    is_finite: tl.tensor,
    is_inside: tl.tensor,
    AT: tl.constexpr,
    BITS: tl.constexpr,
    OFFSET: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    TOP: tl.constexpr = 2.0**BITS - 1
    if OFFSET:
        lowest, highest = ends_of(keys)
        d = over(highest - lowest, TOP)
        codes = clamped((values - lowest) * inverse(d) + 0.5, 0.0, TOP).to(tl.int32)
        _put_half(out + AT.m, lowest, is_inside, is_inside, ARCH)
    elif BITS == 8:
        d = over(size_of(keys), 127.0)
        scaled = clamped(values * inverse(d), -127.0, 127.0)
        nearly_half = from_bits(bits_of(scaled) & -(2**31) | 0x3EFFFFFF)  # with its sign
        codes = (scaled + nearly_half).to(tl.int32)  # ties go away from zero
    else:
        # The largest value, with its sign. Of two that are as large, the first.
        size = size_of(keys)
        places = 2 * tl.arange(0, 32)[None, :] + (bits_of(values) < 0).to(tl.int32)
        first = tl.min(tl.where(tl.abs(values) == size, places, 64), 1, keep_dims=True)
        d = over(size * tl.where(first % 2 == 1, -1.0, 1.0), -(TOP + 1) / 2)
        codes = clamped(values * inverse(d) + (TOP / 2 + 1), 0.0, TOP).to(tl.int32)
    _put_half(out + AT.d, d, is_finite, is_inside, ARCH)
    if BITS == 5:
        _put_planes(out + AT.high, codes >> 4, is_inside, 1, 1)
        _put_planes(out + AT.low, codes, is_inside, 4, 16)
    else:
        _put_planes(out + AT.codes, codes, is_inside, BITS, 16)


@triton.jit
def _sums(grid: tl.tensor, codes: tl.tensor) -> tuple[tl.tensor, ...]:
    squares, products = (
        tl.sum(codes * codes, -1, keep_dims=True),
        tl.sum(codes * grid, -1, keep_dims=True),
    )
    return tl.sum(codes, -1, keep_dims=True), squares, products


@triton.jit
def _fit_with_offset(
    values: tl.tensor, TOP: tl.constexpr, TRIALS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """`scale * code - minimum` fits each row."""
    lowest, highest = ends_of(keys_of(values))
    lowest = tl.minimum(lowest, 0.0) + 0.0  # not -0.0, whose sign would reach the scale
    step = over(highest - lowest, _GRID)
    grid = nearest((values - lowest) * inverse(step), 0.0, _GRID)
    total, places = tl.sum(grid, -1, keep_dims=True), grid.to(tl.float32)
    scale, minimum, best = (
        over(highest - lowest, TOP),
        0.0 - lowest,
        tl.zeros(step.shape, tl.float32),
    )
    for at in tl.static_range(0, count_of(TRIALS), 2):
        codes, squares, products = _sums(
            grid, nearest(places * TRIALS[at] + TRIALS[at + 1], 0.0, TOP)
        )
        together = (32 * products - codes * total).to(tl.float32)
        slope = together * inverse((32 * squares - codes * codes).to(tl.float32))
        start = lowest + (total.to(tl.float32) - slope * codes.to(tl.float32)) * 0.03125 * step
        wins = (slope * together > best) & (start <= 0)
        best, scale = tl.where(wins, slope * together, best), tl.where(wins, slope * step, scale)
        minimum = tl.where(wins, 0.0 - start, minimum)
    return scale, minimum


@triton.jit
def _halves(six_bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(six_bits, (six_bits.shape[0], 2, 4)), (0, 2, 1)))


@triton.jit
def with_minima(
    out: tl.tensor,
    values: tl.tensor,
    is_finite: tl.tensor,
    is_inside: tl.tensor,
    AT: tl.constexpr,
    BITS: tl.constexpr,
    TRIALS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = values.shape[0]
    TOP: tl.constexpr = 2.0**BITS - 1
    subs = tl.reshape(values, (ROWS, 8, 32))
    scales, minima = _fit_with_offset(subs, TOP, TRIALS)
    scales, minima = tl.reshape(scales, (ROWS, 8)), tl.reshape(minima, (ROWS, 8))
    d = _put_half(out + AT.d, over(ends_of(keys_of(scales))[1], 63.0), is_finite, is_inside, ARCH)
    m = _put_half(out + AT.m, over(ends_of(keys_of(minima))[1], 63.0), is_inside, is_inside, ARCH)
    scales, minima = (
        nearest(scales * inverse(d), 0.0, 63.0),
        nearest(minima * inverse(m), 0.0, 63.0),
    )
    factors, added = inverse(d * scales.to(tl.float32)), m * minima.to(tl.float32)
    codes = tl.reshape(
        nearest((subs + added[:, :, None]) * factors[:, :, None], 0.0, TOP), (ROWS, 256)
    )

    first_scales, last_scales = _halves(scales)
    first_minima, last_minima = _halves(minima)
    four = out + AT.scales + tl.arange(0, 4)[None, :]
    tl.store(four, (first_scales | (last_scales >> 4 << 6)).to(tl.uint8), is_inside)
    tl.store(four + 4, (first_minima | (last_minima >> 4 << 6)).to(tl.uint8), is_inside)
    tl.store(four + 8, ((last_scales & 15) | (last_minima << 4)).to(tl.uint8), is_inside)
    if BITS == 5:
        _put_planes(out + AT.high, codes >> 4, is_inside, 1, 32)
        _put_planes(out + AT.low, codes, is_inside, 4, 32)
    else:
        _put_planes(out + AT.codes, codes, is_inside, 4, 32)


@triton.jit
def _signed_size(values: tl.tensor) -> tl.tensor:
    lowest, highest = ends_of(keys_of(values))
    return tl.where(highest >= -lowest, highest, lowest)


@triton.jit
def centred(
    out: tl.tensor,
    values: tl.tensor,
    is_finite: tl.tensor,
    is_inside: tl.tensor,
    AT: tl.constexpr,
    TRIALS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = values.shape[0]
    subs = tl.reshape(values, (ROWS, 16, 16))
    step = over(_signed_size(subs), -_GRID)
    grid = nearest(subs * inverse(step), -_GRID, _GRID)
    scales, best = tl.zeros(step.shape, tl.float32), tl.zeros(step.shape, tl.float32)
    for at in tl.static_range(0, count_of(TRIALS), 2):
        _, squares, products = _sums(grid, nearest(grid.to(tl.float32) * TRIALS[at], -32.0, 31.0))
        slope = products.to(tl.float32) * inverse(squares.to(tl.float32))
        gain = slope * products.to(tl.float32)
        scales, best = tl.where(gain > best, slope * step, scales), tl.maximum(gain, best)
    scales = tl.reshape(scales, (ROWS, 16))
    d = _put_half(out + AT.d, 0.0 - over(_signed_size(scales), 128.0), is_finite, is_inside, ARCH)
    stored = nearest(scales * inverse(d), -128.0, 127.0)
    tl.store(out + AT.scales + tl.arange(0, 16)[None, :], stored.to(tl.uint8), is_inside)
    factors = inverse(d * stored.to(tl.float32))
    codes = tl.reshape(nearest(subs * factors[:, :, None], -32.0, 31.0), (ROWS, 256)) + 32
    _put_planes(out + AT.low, codes, is_inside, 4, 64)
    _put_planes(out + AT.high, codes >> 4, is_inside, 2, 32)
