"""One kernel for every encoder. A program takes whole groups, and reads a long one twice."""

import math
from typing import Any

import triton
import triton.language as tl

from ..facts.encoders import BOUNDS, ENCODERS, LARGEST_SEARCHED, RANKED, TRIALS
from ..facts.variants import Encode
from . import gguf, scaled
from .steps import INFINITY_BITS, keys_of, range_of, size_of, widened

_LARGEST_SEARCHED_BITS = tl.constexpr((127 + int(math.log2(LARGEST_SEARCHED))) << 23)


def constants_of(variant: Encode) -> dict[str, Any]:
    own, ranked = ENCODERS[variant.encoder], RANKED.get(variant.encoder, 0)
    numbers = (TRIALS | BOUNDS).get(variant.encoder, BOUNDS["e2m1"])
    return {
        "SPAN": variant.span,
        "FAMILY": own.family,
        "BITS": own.bits,
        "BLOCK_BYTES": own.block_bytes,
        "OFFSET": own.offset,
        "NUMBERS": numbers,
        "RANKED": (ranked % 2**32, ranked >> 32),
    }


@triton.jit
def _put_codes(
    out: tl.tensor,
    codes: tl.tensor,
    left: tl.tensor,
    is_inside: tl.tensor,
    BITS: tl.constexpr,
    HIGH_FIRST: tl.constexpr,
) -> None:
    SPAN: tl.constexpr = codes.shape[1]
    if BITS == 8:
        places = tl.arange(0, SPAN)[None, :]
        tl.store(out + places, codes.to(tl.uint8), is_inside & (places < left))
    else:
        shifts = (tl.arange(0, 8) ^ (1 if HIGH_FIRST else 0)) * 4
        words = tl.sum(
            tl.reshape(codes, (codes.shape[0], SPAN // 8, 8)) << shifts[None, None, :], 2
        )
        places = tl.arange(0, SPAN // 8)[None, :]
        tl.store(out.to(tl.pointer_type(tl.int32)) + places, words, is_inside & (places * 8 < left))


@triton.jit
def pack(
    out: tl.tensor,
    x: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    global_scales: tl.tensor,
    groups: tl.tensor,
    groups_per_matrix: tl.tensor,
    group: tl.tensor,
    dtype: tl.tensor,
    symmetric: tl.tensor,
    SPAN: tl.constexpr,
    FAMILY: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    OFFSET: tl.constexpr,
    NUMBERS: tl.constexpr,
    RANKED: tl.constexpr,
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = VECTORS * LANES // SPAN
    index = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    is_inside, places = index < groups, tl.arange(0, SPAN)[None, :]
    length = group // 8 * 8  # which tells the compiler that vectors are whole
    x += index * length + places
    # Zeros fill a short span. Where groups vary, the range counts from zero anyway.
    values = widened(tl.load(x, is_inside & (places < length), 0), dtype, ARCH)
    low, high = keys_of(values)
    IS_LONG: tl.constexpr = SPAN > 256
    if IS_LONG:
        done = length * 0 + SPAN
        while done < length:
            later = tl.load(x + done // 8 * 8, is_inside & (places < (length - done) // 8 * 8), 0)
            other_low, other_high = keys_of(widened(later, dtype, ARCH))
            low, high, done = tl.minimum(low, other_low), tl.maximum(high, other_high), done + SPAN
    LIMIT: tl.constexpr = _LARGEST_SEARCHED_BITS if FAMILY == "searched" else INFINITY_BITS
    lowest, highest, is_finite = range_of(low, high, LIMIT)
    values, size = tl.where(is_finite, values, 0.0), size_of(lowest, highest)

    if FAMILY == "plain":
        out += index * BLOCK_BYTES
        gguf.plain(out, values, lowest, highest, is_finite, is_inside, BITS, OFFSET, ARCH)
    elif FAMILY == "searched" and OFFSET:
        gguf.with_minima(
            out + index * BLOCK_BYTES, values, is_finite, is_inside, BITS, NUMBERS, ARCH
        )
    elif FAMILY == "searched":
        gguf.centred(out + index * BLOCK_BYTES, values, is_finite, is_inside, NUMBERS, ARCH)
    else:
        zero = 0
        if FAMILY == "affine":
            own = scales.to(tl.pointer_type(x.dtype.element_ty)) + index
            factor, zero = scaled.affine(
                lowest,
                highest,
                is_finite,
                own,
                zero_points + index,
                is_inside,
                dtype,
                symmetric,
                BITS,
                OFFSET,
                ARCH,
            )
        elif FAMILY == "table":
            factor = scaled.table(
                size, is_finite, scales.to(tl.pointer_type(tl.uint32)) + index, is_inside
            )
        elif SPAN == 16:
            outer = tl.load(global_scales + index // groups_per_matrix, is_inside, 1.0)
            factor = scaled.two_levels(size, is_finite, scales + index, is_inside, outer)
        else:
            factor = scaled.power_of_two(size, is_finite, scales + index, is_inside, BITS)
        out += index * (length // 8 * BITS)
        codes = scaled.codes_of(values, factor, zero, FAMILY, BITS, OFFSET, NUMBERS, RANKED, ARCH)
        _put_codes(out, codes, length, is_inside, BITS, FAMILY == "table")
        if IS_LONG:
            done = length * 0 + SPAN
            while done < length:
                left = (length - done) // 8 * 8
                later = tl.load(x + done // 8 * 8, is_inside & is_finite & (places < left), 0)
                codes = scaled.codes_of(
                    widened(later, dtype, ARCH),
                    factor,
                    zero,
                    FAMILY,
                    BITS,
                    OFFSET,
                    NUMBERS,
                    RANKED,
                    ARCH,
                )
                _put_codes(out + done // 8 * BITS, codes, left, is_inside, BITS, FAMILY == "table")
                done += SPAN
