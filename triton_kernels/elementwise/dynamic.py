"""The kernels of quantize_dynamic, which find each block's scale.

A vector is known by the number of its block and its place in that block. `dims` turns the two into
offsets, counted in vectors. A place past a ragged
edge stands for the last vector before it, which changes neither a maximum nor a result.
"""

import triton
import triton.language as tl

from ..conversions import widened
from ..facts.arguments import Divisor, Space, Target
from ..indexing import for_each_row, load_vectors, locate, quotient, vector_pointers
from .quantizing import divisor_of, store_quantized


@triton.jit
def _peel(index: tl.tensor, divisor: Divisor) -> tuple[tl.tensor, tl.tensor]:
    outer = quotient(index, divisor)
    return index - outer * divisor.value, outer


@triton.jit
def _offsets(block: tl.tensor, place: tl.tensor, dims: tl.tuple) -> tuple[tl.tensor, ...]:
    """In out, x and the scales. One dimension, the usual case, needs no division."""
    if dims[1].last == 0:
        position = tl.minimum(block * dims[0].block.value + place, dims[0].last)
        out, x, scale = position * dims[0].out, position * dims[0].x, block * dims[0].scale
    else:
        out, x, scale = place * 0, place * 0, block * 0
        for axis in tl.static_range(len(dims)):
            dim = dims[axis]
            if axis < 2 or dim.last > 0:
                axis_block, block = _peel(block, dim.blocks)
                axis_place, place = _peel(place, dim.block)
                position = tl.minimum(axis_block * dim.block.value + axis_place, dim.last)
                out += position * dim.out
                x += position * dim.x
                scale += axis_block * dim.scale
    return out, x, scale


@triton.jit
def _magnitudes(bits: tl.tensor) -> tl.tensor:
    """As bits. They sort like the values, with NaN on top."""
    return bits & (1 << bits.dtype.primitive_bitwidth - 1) - 1


@triton.jit
def _sizes(bits: tl.tensor) -> tl.tensor:
    return tl.max(_magnitudes(bits), 1)


@triton.jit
def _scales_from(largest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    scales = tl.div_rn(largest, highest)
    return tl.where(scales == 0, 1.0, scales)


@triton.jit
def _tile(BLOCKS: tl.constexpr, PLACES: tl.constexpr, RUN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Flat, so that neighbouring threads take RUN neighbouring places, and then the next block."""
    index = tl.arange(0, BLOCKS * PLACES).to(tl.uint32)
    return index // RUN % BLOCKS, index // (RUN * BLOCKS) * RUN + index % RUN


@triton.jit
def _block_maxima(sizes: tl.tensor, PLACES: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """With the shape of the tile, so that every thread has the maximum of its own block."""
    grid = tl.reshape(sizes, (PLACES // RUN, sizes.numel // PLACES, RUN))
    maxima = tl.max(tl.max(grid, 0, keep_dims=True), 2, keep_dims=True)
    return tl.reshape(tl.broadcast_to(maxima, grid.shape), sizes.shape)


@triton.jit
def resident(
    out: tl.tensor,
    x: tl.tensor,
    scales_out: tl.tensor,
    dims: tl.tuple,
    blocks: tl.tensor,
    places: tl.tensor,
    target: Target,
    share: tl.tensor,
    finishes: tl.tensor,
    PLACES: tl.constexpr,
    PARTS: tl.constexpr,
    RUN: tl.constexpr,
    LANES: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Blocks of at most PLACES vectors, which wait in registers for their scale.

    A large block is quantized in PARTS, one after another. That takes fewer registers, so another
    program can load in the meantime.
    """
    PART: tl.constexpr = PLACES // PARTS
    block, first = _tile(VECTORS // PLACES, PART, RUN)
    block += tl.program_id(0).to(tl.uint32) * (VECTORS // PLACES)
    exists, block = block < blocks, tl.minimum(block, blocks - 1)
    offsets, parts = [], []
    for part in tl.static_range(PARTS):
        offsets += [_offsets(block, tl.minimum(first + part * PART, places - 1), dims)]
        parts += [tl.load(vector_pointers(x, offsets[part][1] * LANES, LANES))]
    sizes = _sizes(parts[0])
    for part in tl.static_range(1, PARTS):
        sizes = tl.maximum(sizes, _sizes(parts[part]))
    largest = _block_maxima(sizes, PART, RUN).to(x.dtype.element_ty)
    scales = _scales_from(widened(largest, target.source, ARCH), target.highest)
    tl.store(scales_out + offsets[0][2], scales, exists & (first == 0))
    divisor = divisor_of(scales[:, None])
    for part in tl.static_range(PARTS):
        pointers = vector_pointers(out, offsets[part][0] * LANES, LANES)
        mask = (exists & (first + part * PART < places))[:, None]
        store_quantized(pointers, mask, parts[part], divisor, 0.0, target, ARCH, MAY_OVERFLOW=False)


@triton.jit
def _load(
    x: tl.tensor, at: tl.tensor, dims: tl.tuple, LANES: tl.constexpr, GATHERS: tl.constexpr
) -> tl.tensor:
    """With GATHERS, the offsets in x count elements."""
    return load_vectors(x, at if GATHERS else at * LANES, dims[0].x // LANES, LANES, GATHERS)


@triton.jit
def _share_of_program(
    blocks: tl.tensor,
    places: tl.tensor,
    share: tl.tensor,
    finishes: tl.tensor,
    BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Its first block, the range of places that it measures, and the range that is its share.

    Programs go backwards, so that the start of x is still in the cache for a kernel that follows.
    """
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.uint32)
    tiles = (blocks + BLOCKS - 1) // BLOCKS
    begin = program // tiles * share
    end = tl.minimum(begin + share, places)
    # All places if it finishes, else its share. `where` would make ptxas wait between loads.
    measured = begin * (1 - finishes), tl.maximum(end, places * finishes)
    return program % tiles * BLOCKS, measured, (begin, end)


@triton.jit
def _measure(
    x: tl.tensor,
    dims: tl.tuple,
    block: tl.tensor,
    place: tl.tensor,
    places: tl.tuple,
    BY_LANE: tl.constexpr,
    PLACES: tl.constexpr,
    PARTS: tl.constexpr,
    GATHERS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The largest size that each vector of the tile meets, with PARTS tiles in flight."""
    first, last = places
    nothing = tl.zeros((block.numel, LANES), x.dtype.element_ty)
    sizes = _magnitudes(nothing) if BY_LANE else _sizes(nothing)
    while first < last:
        parts = []
        for _ in tl.static_range(PARTS):
            at = _offsets(block, tl.minimum(first + place, last - 1), dims)
            parts += [_load(x, at[1], dims, LANES, GATHERS)]
            first += PLACES
        for part in tl.static_range(PARTS):
            sizes = tl.maximum(sizes, _magnitudes(parts[part]) if BY_LANE else _sizes(parts[part]))
    return sizes


@triton.jit
def _finish(
    out: tl.tensor,
    x: tl.tensor,
    dims: tl.tuple,
    block: tl.tensor,
    place: tl.tensor,
    places: tl.tuple,
    divisor: tl.tuple,
    target: Target,
    PLACES: tl.constexpr,
    GATHERS: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    first, last = places
    while first < last:
        at = _offsets(block, tl.minimum(first + place, last - 1), dims)
        bits = _load(x, at[1], dims, LANES, GATHERS)
        pointers = vector_pointers(out, at[0] * LANES, LANES)
        store_quantized(pointers, None, bits, divisor, 0.0, target, ARCH, MAY_OVERFLOW=False)
        first += PLACES


@triton.jit
def _raise_maxima(maxima: tl.tensor, largest: tl.tensor, mask: tl.tensor) -> None:
    bits = largest.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    tl.atomic_max(maxima.to(tl.pointer_type(tl.int32)), bits, mask, sem="relaxed")


@triton.jit
def looping(
    out: tl.tensor,
    x: tl.tensor,
    scales_out: tl.tensor,
    dims: tl.tuple,
    blocks: tl.tensor,
    places: tl.tensor,
    target: Target,
    share: tl.tensor,
    finishes: tl.tensor,
    PLACES: tl.constexpr,
    PARTS: tl.constexpr,
    RUN: tl.constexpr,
    GATHERS: tl.constexpr,
    LANES: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Blocks of any size. A program has a `share` of their places.

    If it `finishes`, it measures the whole blocks, then reads its share again from the cache.
    Otherwise it measures its share, and only raises the maxima in `scales_out`.
    """
    BLOCKS: tl.constexpr = VECTORS // PLACES
    first_block, measured, written = _share_of_program(blocks, places, share, finishes, BLOCKS)
    block, place = _tile(BLOCKS, PLACES, RUN)
    is_first = (first_block + block < blocks) & (place == 0)
    block = tl.minimum(first_block + block, blocks - 1)

    sizes = _measure(x, dims, block, place, measured, False, PLACES, PARTS, GATHERS, LANES)
    largest = _block_maxima(sizes, PLACES, RUN).to(x.dtype.element_ty)
    largest = widened(largest, target.source, ARCH)
    scale_pointers = scales_out + _offsets(block, place * 0, dims)[2]
    if finishes:
        scales = _scales_from(largest, target.highest)
        tl.store(scale_pointers, scales, is_first & (written[0] == 0))
        divisor = divisor_of(scales[:, None])
        _finish(out, x, dims, block, place, written, divisor, target, PLACES, GATHERS, LANES, ARCH)
    else:
        _raise_maxima(scale_pointers, largest, is_first)


@triton.jit
def columns(
    out: tl.tensor,
    x: tl.tensor,
    scales_out: tl.tensor,
    dims: tl.tuple,
    blocks: tl.tensor,
    places: tl.tensor,
    target: Target,
    share: tl.tensor,
    finishes: tl.tensor,
    PLACES: tl.constexpr,
    PARTS: tl.constexpr,
    LANES: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """As `looping`, where each lane of a vector has its own scale. `blocks` counts such vectors."""
    BLOCKS: tl.constexpr = VECTORS // PLACES
    first_block, measured, written = _share_of_program(blocks, places, share, finishes, BLOCKS)
    block, place = _tile(BLOCKS, PLACES, 1)
    block = tl.minimum(first_block + block, blocks - 1)

    sizes = _measure(x, dims, block, place, measured, True, PLACES, PARTS, False, LANES)
    largest = tl.max(tl.reshape(sizes, (PLACES, BLOCKS * LANES)), 0).to(x.dtype.element_ty)
    largest = widened(largest, target.source, ARCH)
    column = tl.arange(0, BLOCKS * LANES).to(tl.uint32)
    column_block = first_block + column // LANES
    at = _offsets(tl.minimum(column_block, blocks - 1), column * 0, dims)[2]
    scale_pointers = scales_out + at + column % LANES * (dims[0].scale // LANES)
    if finishes:
        scales = _scales_from(largest, target.highest)
        tl.store(scale_pointers, scales, (column_block < blocks) & (written[0] == 0))
        divisor = [for_each_row(part, PLACES).reshape(sizes.shape) for part in divisor_of(scales)]
        _finish(out, x, dims, block, place, written, divisor, target, PLACES, False, LANES, ARCH)
    else:
        _raise_maxima(scale_pointers, largest, column_block < blocks)


@triton.jit
def settle(
    scales: tl.tensor,
    space: Space,
    highest: tl.tensor,
    VECTORS: tl.constexpr,
) -> None:
    """Around `looping` programs that share blocks: clears the maxima, or turns them into scales."""
    dims, begin, end = space
    wanted = begin + tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    at = locate(tl.minimum(wanted, end - 1), dims)[0]
    values = tl.zeros((VECTORS,), tl.float32)
    if highest > 0:
        values = _scales_from(tl.load(scales + at), highest)
    tl.store(scales + at, values, wanted < end)
