"""Attention for a few new tokens, which also writes them to the cache.

The grid does not depend on the length, so one CUDA graph serves them all. A tile is sixteen queries
that share a head of keys. Its programs each take a part of the keys, and the last one to finish
adds the parts, in a fixed order.
"""

import triton
import triton.language as tl

from . import ptx, rotary
from .conversions import code_of, decode, encode, from_bits, widened
from .facts import codes
from .facts.arguments import Heads, Norm, Ring, Rotation, Scoring

_QUERIES = tl.constexpr(codes.ATTEND_QUERIES)
_LEAST_SPAN = tl.constexpr(128)  # of a part's keys: adding parts up costs more than these
_NEW_AT_ONCE = tl.constexpr(4)
_PARTS_AT_ONCE = tl.constexpr(16)
_PREFETCHED = tl.constexpr(256)  # positions of a part
_LONGEST = tl.constexpr(codes.ATTEND_LONGEST)
_LOWEST = tl.constexpr(-3e38)  # unlike an infinity, it can be subtracted from itself


@triton.jit
def _row(heads: Heads, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    offset = batch * heads.batch_stride + head * heads.head_stride + token * heads.token_stride
    return heads.address.to(tl.int64) + offset


@triton.jit
def _entries(
    cache: tl.tensor, counts: tl.tensor, room: tl.tensor, row_bytes: tl.tensor
) -> tl.tensor:
    """The addresses of positions, counted from a multiple of `room` and below twice that."""
    entries = tl.where(counts < room, counts, counts - room)
    return cache + entries.to(tl.int64) * row_bytes


@triton.constexpr_function
def _held_as(dtype: str, architecture: int) -> tl.dtype:
    """Floats for a tensor core, since only those does Triton load ahead. Else bits."""
    if architecture < 80 or dtype == "float32":
        return tl.uint32 if dtype == "float32" else tl.uint16
    return tl.float16 if dtype == "float16" else tl.bfloat16


@triton.jit
def _vectors(
    rows: tl.tensor, wanted: tl.tensor, width: tl.tensor, HELD: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Pointers and a mask. Rows start at multiples of 16 bytes, and hold multiples of 8 values."""
    starts = tl.multiple_of(rows.to(tl.pointer_type(HELD)), 16)
    columns = tl.arange(0, WIDTH)[None, :]
    return starts[:, None] + columns, wanted[:, None] & (columns < width // 8 * 8)


@triton.jit
def _load(
    rows: tl.tensor, wanted: tl.tensor, width: tl.tensor, HELD: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    pointers, mask = _vectors(rows, wanted, width, HELD, WIDTH)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _store(rows: tl.tensor, wanted: tl.tensor, width: tl.tensor, values: tl.tensor) -> None:
    pointers, mask = _vectors(rows, wanted, width, values.dtype, values.shape[1])
    tl.store(pointers, values, mask)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, X: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    if b.dtype.is_floating():
        product = tl.dot(a.to(b.dtype, bitcast=True), b)
    else:
        left, right = decode(a, X, ARCH).to(tl.float32), decode(b, X, ARCH).to(tl.float32)
        product = tl.dot(left, right, input_precision="ieee")
    return product


@triton.jit
def _capped(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`cap * tanh(scores / cap)`. Near zero the quotient would cancel, and a series takes over."""
    x = scores / cap
    series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
    return cap * tl.where(tl.abs(x) < 0.15, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def _sinks(scoring: Scoring, head: tl.tensor, wanted: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    if scoring.sinks_dtype == code_of("float32"):
        sinks = from_bits(tl.load(scoring.sinks.to(tl.pointer_type(tl.uint32)) + head, wanted, 0))
    else:
        bits = tl.load(scoring.sinks.to(tl.pointer_type(tl.uint16)) + head, wanted, 0)
        sinks = widened(bits, scoring.sinks_dtype, ARCH)
    return sinks


@triton.jit
def _add_parts(means: tl.tensor, logs: tl.tensor, stride: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """From each part's mean values and the logarithm of their weight. A row is one thread's."""
    top, total = tl.full(logs.shape, _LOWEST, tl.float32), tl.zeros(logs.shape, tl.float32)
    sums, first = tl.zeros(means.shape, tl.float32), parts * 0
    while first < parts:
        found, higher = (), top
        for at in tl.static_range(_PARTS_AT_ONCE):
            offset, exists = (first + at) * stride, first + at < parts
            log = tl.load(logs + offset, exists, float("-inf"), cache_modifier=".cg")
            found += ((log, tl.load(means + offset, exists, 0.0, cache_modifier=".cg")),)
            higher = tl.maximum(higher, log)
        shrink = tl.exp(top - higher)
        top, total, sums = higher, total * shrink, sums * shrink
        for at in tl.static_range(_PARTS_AT_ONCE):
            share = tl.exp(found[at][0] - top)
            total, sums = total + share, sums + share * found[at][1]
        first += _PARTS_AT_ONCE
    return sums / total


@triton.jit
def _fields_of(ring: Ring) -> tl.tuple:
    """With addresses as integers."""
    keys, values, room = ring.key_cache.to(tl.int64), ring.value_cache.to(tl.int64), ring.room
    mask, mask_length = ring.mask.to(tl.int64), ring.mask_length
    if ring.place.to(tl.int64) != 0:
        keys, values, mask = tl.load(ring.place), tl.load(ring.place + 1), tl.load(ring.place + 3)
        room = tl.load(ring.place + 2).to(tl.int32)
        mask_length = tl.load(ring.place + 4).to(tl.int32)
    return keys, values, room, mask, mask_length


@triton.jit
def _part_of(
    lengths: tl.tensor,
    tokens: tl.tensor,
    room: tl.tensor,
    scoring: Scoring,
    part: tl.tensor,
    most_parts: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The length; the position in entry 0; a part's first and end position; the number of parts."""
    length = tl.minimum(tl.maximum(tl.load(lengths), 0), _LONGEST).to(tl.int32)
    end = length + tokens
    oldest = tl.maximum(tl.maximum(length - scoring.window + 1, end - room), 0)
    span = tl.maximum(tl.cdiv(end - oldest, most_parts * BLOCK) * BLOCK, _LEAST_SPAN)
    first = oldest + part * span
    stop = first + tl.minimum(span, end - first)
    return length, oldest // room * room, first, stop, tl.cdiv(end - oldest, span)


@triton.jit
def _prefetch(
    cache: tl.tensor, first: tl.tensor, stop: tl.tensor, room: tl.tensor, row_bytes: tl.tensor
) -> None:
    counts = first + tl.arange(0, _PREFETCHED)
    rows = _entries(cache, counts, room, row_bytes)
    for offset in range(0, row_bytes, 128):
        ptx.prefetch(rows + offset, counts < stop)


@triton.jit
def attend(
    result: Heads,
    q: Heads,
    k: Heads,
    v: Heads,
    ring: Ring,
    scoring: Scoring,
    rotation: Rotation,
    query_norm: Norm,
    key_norm: Norm,
    lengths: tl.tensor,
    length_stride: tl.tensor,
    tokens: tl.tensor,
    key_heads: tl.tensor,
    group: tl.tensor,
    key_width: tl.tensor,
    value_width: tl.tensor,
    most_parts: tl.tensor,
    workspace: tl.tensor,
    arrivals: tl.tensor,
    X: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`group` heads of queries share one of keys. `arrivals` has a zero per tile, and keeps it."""
    HELD: tl.constexpr = _held_as(X, ARCH)
    all_tiles = tl.num_programs(0) // most_parts
    tile, part = tl.program_id(0) % all_tiles, tl.program_id(0) // all_tiles
    SIZE: tl.constexpr = 4 if X == "float32" else 2
    key_bytes, value_bytes, tiles = (
        SIZE * key_width,
        SIZE * value_width,
        tl.cdiv(group * tokens, _QUERIES),
    )
    batch, key_head = tile // tiles // key_heads, tile // tiles % key_heads
    lengths, first_head = lengths + batch * length_stride, (tile // tiles).to(tl.int64)
    if ring.place.to(tl.int64) != 0:  # in a replay the cache is older than the kernel before
        keys, values, room, _, _ = _fields_of(ring)
        _, lap, first, stop, _ = _part_of(lengths, tokens, room, scoring, part, most_parts, BLOCK)
        _prefetch(keys + first_head * room * key_bytes, first - lap, stop - lap, room, key_bytes)
        _prefetch(
            values + first_head * room * value_bytes, first - lap, stop - lap, room, value_bytes
        )
    ptx.await_inputs()

    keys, values, room, mask, mask_length = _fields_of(ring)
    first_query = tile % tiles * _QUERIES
    query = first_query + tl.arange(0, _QUERIES)
    head, token, is_query = key_head * group + query % group, query // group, query < group * tokens
    rows = _row(q, batch, head, token)
    if X == "float32":
        queries = _load(rows, is_query, key_width, HELD, WIDTH)
    else:
        operands = rotary.load_operands(
            rows, batch, token, is_query, key_width, rotation, query_norm, X, WIDTH, ARCH
        )
    length, lap, first, stop, parts = _part_of(
        lengths, tokens, room, scoring, part, most_parts, BLOCK
    )
    if part >= parts:
        return
    end = length + tokens
    keys, values = keys + first_head * room * key_bytes, values + first_head * room * value_bytes

    # Each program writes the new tokens that it will read, so none waits for another.
    for written in range(tl.maximum(first, length), stop, _NEW_AT_ONCE):
        fresh = written + tl.arange(0, _NEW_AT_ONCE)
        new, is_new = fresh - length, fresh < stop
        new_values = _load(_row(v, batch, key_head, new), is_new, value_width, HELD, WIDTH)
        new_rows = _row(k, batch, key_head, new)
        if X == "float32":
            new_keys = _load(new_rows, is_new, key_width, HELD, WIDTH)
        else:
            of_keys = rotary.load_operands(
                new_rows, batch, new, is_new, key_width, rotation, key_norm, X, WIDTH, ARCH
            )
            new_keys = rotary.rotated(of_keys, key_width, rotation, key_norm, X, ARCH)
        _store(_entries(keys, fresh - lap, room, key_bytes), is_new, key_width, new_keys)
        _store(_entries(values, fresh - lap, room, value_bytes), is_new, value_width, new_values)
    if X != "float32":
        queries = rotary.rotated(operands, key_width, rotation, query_norm, X, ARCH)
    tl.debug_barrier()

    mask = mask.to(tl.pointer_type(tl.uint8)) + batch.to(tl.int64) * mask_length
    top, total = tl.full([_QUERIES], _LOWEST, tl.float32), tl.zeros([_QUERIES], tl.float32)
    if (scoring.sinks.to(tl.int64) != 0) & (part == 0):
        top, total = tl.maximum(_sinks(scoring, head, is_query, ARCH), top), total + 1
    sums = tl.zeros([_QUERIES, WIDTH], tl.float32)
    for start in tl.range(first, stop, BLOCK, num_stages=STAGES):
        position = start + tl.arange(0, BLOCK)
        exists = position < stop
        is_token = tl.load(mask + position, exists & (position < mask_length), 1) != 0
        key_rows = _entries(keys, position - lap, room, key_bytes)
        value_rows = _entries(values, position - lap, room, value_bytes)
        some_keys = _load(key_rows, exists, key_width, HELD, WIDTH)
        some_values = _load(value_rows, exists, value_width, HELD, WIDTH)

        scores = _dot(queries, some_keys.T, X, ARCH) * scoring.scale
        if scoring.cap > 0:
            scores = _capped(scores, scoring.cap)
        # Padding counts as a later position. Without its sign, that is older than any window.
        position = tl.where(exists & is_token, position, end + _QUERIES)
        age = (length + token)[:, None] - position[None, :]
        scores = tl.where(age.to(tl.uint32) < scoring.window.to(tl.uint32), scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        sums = sums * shrink[:, None] + _dot(encode(weights, X, ARCH), some_values, X, ARCH)
        top, total = higher, total * shrink + tl.sum(weights, 1)

    means = sums / tl.where(total == 0, 1, total)[:, None]
    if parts == 1:
        _store(_row(result, batch, head, token), is_query, value_width, encode(means, X, ARCH))
        return

    # A part has its queries' means, and then their logarithms.
    STRIDE: tl.constexpr = _QUERIES * (WIDTH + 1)
    workspace += tile.to(tl.int64) * most_parts * STRIDE
    place, at = workspace + part * STRIDE, tl.arange(0, _QUERIES)
    logs = tl.where(total == 0, _LOWEST, top + tl.log(total))
    tl.store(place + at[:, None] * WIDTH + tl.arange(0, WIDTH), means, is_query[:, None])
    tl.store(place + _QUERIES * WIDTH + at, logs, is_query)
    tl.debug_barrier()
    if tl.atomic_add(arrivals + tile, 1) == parts - 1:
        tl.store(arrivals + tile, 0)
        done, count = part * 0, tl.minimum(group * tokens - first_query, _QUERIES) * (WIDTH // 4)
        while done < count:  # four values for each thread
            four = tl.minimum(done + tl.arange(0, VECTORS), count - 1)[:, None]
            row, columns = four // (WIDTH // 4), four % (WIDTH // 4) * 4 + tl.arange(0, 4)[None, :]
            added = _add_parts(
                workspace + row * WIDTH + columns, workspace + _QUERIES * WIDTH + row, STRIDE, parts
            )
            row += first_query
            starts = _row(result, batch, key_head * group + row % group, row // group)
            bits = encode(added, X, ARCH)
            tl.store(starts.to(tl.pointer_type(bits.dtype)) + columns, bits, columns < value_width)
            done += VECTORS
