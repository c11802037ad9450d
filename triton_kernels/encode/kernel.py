"""One kernel for every encoder. A program takes whole groups, and reads a long one twice."""

from typing import Any

import triton
import triton.language as tl

from ..conversions import widened
from ..decode.forms import fields_of
from ..facts.encoders import BOUNDS, ENCODERS, LARGEST_SEARCHED, RANKED, TRIALS
from ..facts.formats import ROWS as FORMATS
from ..facts.kernels.weights import Encode
from . import gguf, scaled
from .steps import joined_keys, keys_of, size_of


def constants_of(variant: Encode) -> dict[str, Any]:
    encoder, ranked = ENCODERS[variant.encoder], RANKED.get(variant.encoder, 0)
    return {
        "SPAN": variant.span,
        "GROUP": encoder.group,
        "FAMILY": encoder.family,
        "BITS": encoder.bits,
        "BLOCK_BYTES": encoder.block_bytes,
        "FIELDS": fields_of(FORMATS[variant.encoder]) if encoder.block_bytes else None,
        "OFFSET": encoder.offset,
        "LIMIT": LARGEST_SEARCHED if encoder.family == "searched" else float("inf"),
        "NUMBERS": (TRIALS | BOUNDS).get(variant.encoder),
        "RANKED": (ranked % 2**32, ranked >> 32),
    }


@triton.jit
def _load_spans(
    x: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    left: tl.tensor,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[ROWS, SPAN], with zeros past `rows` and `left`.

    A thread gets DEPTH neighbouring vectors, so that few repeat the work on a group's scale.
    """
    THREADS: tl.constexpr = ROWS * SPAN // (8 * DEPTH)
    vector = tl.arange(0, DEPTH * THREADS).to(tl.uint32)
    first = (vector % THREADS * DEPTH + vector // THREADS) * 8
    row, place = (first // SPAN).to(tl.int32), (first % SPAN).to(tl.int32)
    pointers = (x + (row * length + place))[None, :] + tl.arange(0, 8)[:, None]
    wanted = (row < rows) & (place < left)
    bits = tl.load(tl.multiple_of(pointers, [16, 2]), wanted[None, :], 0)
    return tl.reshape(tl.permute(tl.reshape(bits, (8, DEPTH, THREADS)), (2, 1, 0)), (ROWS, SPAN))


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
    GROUP: tl.constexpr,
    FAMILY: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    FIELDS: tl.constexpr,
    OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
    NUMBERS: tl.constexpr,
    RANKED: tl.constexpr,
    VECTORS: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = VECTORS * LANES // SPAN
    first = tl.program_id(0).to(tl.int64) * ROWS
    rows, row = tl.minimum(groups - first, ROWS).to(tl.int32), tl.arange(0, ROWS)[:, None]
    index, is_inside = first + row, row < rows
    length = GROUP if GROUP else group // 8 * 8  # which tells the compiler that vectors are whole
    x += first * length
    # Zeros fill a short span. Where groups vary, the range counts from zero anyway.
    values = widened(_load_spans(x, rows, length, length, ROWS, SPAN, DEPTH), dtype, ARCH)
    keys = keys_of(values)
    IS_LONG: tl.constexpr = SPAN > 1024
    if IS_LONG:
        done = length * 0 + SPAN
        while done < length:
            later = _load_spans(x + done, rows, length, length - done, ROWS, SPAN, DEPTH)
            keys, done = joined_keys(keys, keys_of(widened(later, dtype, ARCH))), done + SPAN
    is_finite = size_of(keys) < LIMIT
    values, keys = tl.where(is_finite, values, 0.0), [tl.where(is_finite, key, 0) for key in keys]
    size = size_of(keys)

    if BLOCK_BYTES:
        out += index * BLOCK_BYTES
        if FAMILY == "plain":
            gguf.plain(out, values, keys, is_finite, is_inside, FIELDS, BITS, OFFSET, ARCH)
        elif OFFSET:
            gguf.with_minima(out, values, is_finite, is_inside, FIELDS, BITS, NUMBERS, ARCH)
        else:
            gguf.centred(out, values, is_finite, is_inside, FIELDS, NUMBERS, ARCH)
    else:
        zero = 0
        if FAMILY == "affine":
            scale_pointers = scales.to(tl.pointer_type(x.dtype.element_ty)) + index
            factor, zero = scaled.affine(
                keys,
                is_finite,
                scale_pointers,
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
                later = _load_spans(x + done, rows, length, left, ROWS, SPAN, DEPTH)
                codes = scaled.codes_of(
                    tl.where(is_finite, widened(later, dtype, ARCH), 0.0),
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
