"""What attention may do to its queries and new keys: an RMS norm of each head, and then RoPE.

Each step is rounded as eager rounds it. Tensors are [vectors, width].
"""

import triton
import triton.language as tl

from .conversions import decode, encode
from .facts.arguments import Norm, Rotation


@triton.jit
def _floats(
    rows: tl.tensor, columns: tl.tensor, wanted: tl.tensor, X: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    starts = tl.multiple_of(rows.to(tl.pointer_type(tl.uint16)), 16)
    return decode(tl.load(starts[:, None] + columns, wanted, 0), X, ARCH).to(tl.float32)


@triton.jit
def _rounded(values: tl.tensor, X: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    return decode(encode(values, X, ARCH), X, ARCH).to(tl.float32)


@triton.jit
def _normed(
    values: tl.tensor, weights: tl.tensor, norm: Norm, X: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    values = tl.where(norm.rounds_first != 0, _rounded(values, X, ARCH), values)
    return _rounded(values * (weights + norm.added), X, ARCH)


@triton.jit
def load_operands(
    rows: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
    width: tl.tensor,
    rotation: Rotation,
    norm: Norm,
    X: tl.constexpr,
    WIDTH: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """For `rotated`. A column's partner is the one half a rotation away."""
    columns = tl.arange(0, WIDTH)[None, :]
    # Counted in eights, so that Triton sees whole vectors.
    octet, half = columns // 8, rotation.half // 8
    partners = tl.where(octet < half, octet + half, octet - half) * 8 + columns % 8
    angles = tl.where(octet < rotation.angles // 8, octet, octet - half) * 8 + columns % 8
    exists, turns = wanted[:, None] & (octet < width // 8), wanted[:, None] & (octet < 2 * half)
    offsets = batch * rotation.batch_stride + tokens * rotation.token_stride
    weights, has_norm = norm.weight.to(tl.int64) + 0 * rows, norm.weight.to(tl.int64) != 0
    return (
        _floats(rows, columns, exists, X, ARCH),
        _floats(rows, partners, turns, X, ARCH),
        _floats(weights, columns, exists & has_norm, X, ARCH),
        _floats(weights, partners, turns & has_norm, X, ARCH),
        _floats(rotation.cosines.to(tl.int64) + offsets, angles, turns, X, ARCH),
        _floats(rotation.sines.to(tl.int64) + offsets, angles, turns, X, ARCH),
    )


@triton.jit
def rotated(
    operands: tl.tuple,
    width: tl.tensor,
    rotation: Rotation,
    norm: Norm,
    X: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """As bits."""
    values, partners, weights, partners_weights, cosines, sines = operands
    if norm.weight.to(tl.int64) != 0:
        inverse = tl.rsqrt(tl.sum(values * values, 1) / width + norm.epsilon)[:, None]
        values = _normed(values * inverse, weights, norm, X, ARCH)
        partners = _normed(partners * inverse, partners_weights, norm, X, ARCH)
    columns = tl.arange(0, values.shape[1])[None, :]
    across = _rounded(partners * sines, X, ARCH) * tl.where(columns < rotation.half, -1.0, 1.0)
    turned = _rounded(values * cosines, X, ARCH) + across
    return encode(tl.where(columns < 2 * rotation.half, turned, values), X, ARCH)
