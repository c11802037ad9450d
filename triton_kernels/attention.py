"""Attention for a few new tokens, which also writes them to the cache.

The grid does not depend on the length, so one CUDA graph serves them all. A tile is sixteen queries
that share a head of keys. Its programs each take a part of the keys, and the last one to finish
adds the parts, in a fixed order.
"""

import triton
import triton.language as tl

from .conversions import bits_type, code_of, decode, encode, from_bits, widened
from .facts import codes
from .facts.arguments import Heads, Ring, Scoring

_QUERIES = tl.constexpr(codes.ATTEND_QUERIES)
_MOST_PARTS = tl.constexpr(codes.ATTEND_MOST_PARTS)
_LONGEST = tl.constexpr(codes.ATTEND_LONGEST)
_LOWEST = tl.constexpr(-3e38)  # unlike an infinity, it can be subtracted from itself


@triton.jit
def _row(heads: Heads, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    offset = batch * heads.batch_stride + head * heads.head_stride + token * heads.token_stride
    return heads.address.to(tl.int64) + offset


@triton.jit
def _vectors(
    rows: tl.tensor, wanted: tl.tensor, width: tl.tensor, X: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Pointers and a mask. Rows start at multiples of 16 bytes, and hold multiples of 8 values."""
    starts = tl.multiple_of(rows.to(tl.pointer_type(bits_type(X))), 16)
    columns = tl.arange(0, WIDTH)[None, :]
    return starts[:, None] + columns, wanted[:, None] & (columns < width // 8 * 8)


@triton.jit
def _load(
    rows: tl.tensor, wanted: tl.tensor, width: tl.tensor, X: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    pointers, mask = _vectors(rows, wanted, width, X, WIDTH)
    return tl.load(pointers, mask, 0)


@triton.jit
def _store(
    rows: tl.tensor, wanted: tl.tensor, width: tl.tensor, bits: tl.tensor, X: tl.constexpr
) -> None:
    pointers, mask = _vectors(rows, wanted, width, X, bits.shape[1])
    tl.store(pointers, bits, mask)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, X: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Of two matrices, given as bits."""
    if X == "float32" or ARCH < 80:
        left, right = decode(a, X, ARCH).to(tl.float32), decode(b, X, ARCH).to(tl.float32)
        product = tl.dot(left, right, input_precision="ieee")
    else:
        FLOAT: tl.constexpr = tl.float16 if X == "float16" else tl.bfloat16
        product = tl.dot(a.to(FLOAT, bitcast=True), b.to(FLOAT, bitcast=True))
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
def _add_parts(
    means: tl.tensor, logs: tl.tensor, queries: tl.tensor, parts: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Some queries' results, from each part's mean value and the logarithm of its weight."""
    part = tl.arange(0, _MOST_PARTS)[:, None, None]
    at = part * _QUERIES + queries[None, :, None]
    found = tl.load(logs + at, part < parts, _LOWEST, cache_modifier=".cg")
    pointers = means + at * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    values = tl.load(pointers, part < parts, 0.0, cache_modifier=".cg")
    shares = tl.exp(found - tl.max(found, 0)[None, :, :])
    return tl.sum(values * shares, 0) / tl.sum(shares, 0)


@triton.jit
def attend(
    result: Heads,
    q: Heads,
    k: Heads,
    v: Heads,
    ring: Ring,
    scoring: Scoring,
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
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`group` heads of queries share one of keys. `arrivals` has a zero per tile, and keeps it."""
    all_tiles = tl.num_programs(0) // most_parts
    tile, part = tl.program_id(0) % all_tiles, tl.program_id(0) // all_tiles
    tiles = tl.cdiv(group * tokens, _QUERIES)
    batch, key_head = tile // tiles // key_heads, tile // tiles % key_heads
    keys, values, room = ring.key_cache.to(tl.int64), ring.value_cache.to(tl.int64), ring.room
    mask, mask_length = ring.mask.to(tl.int64), ring.mask_length
    if ring.place.to(tl.int64) != 0:
        keys, values, mask = tl.load(ring.place), tl.load(ring.place + 1), tl.load(ring.place + 3)
        room = tl.load(ring.place + 2).to(tl.int32)
        mask_length = tl.load(ring.place + 4).to(tl.int32)
    length = tl.load(lengths + batch * length_stride)
    length = tl.minimum(tl.maximum(length, 0), _LONGEST).to(tl.int32)

    first_query = tile % tiles * _QUERIES
    query = first_query + tl.arange(0, _QUERIES)
    head, token, is_query = key_head * group + query % group, query // group, query < group * tokens
    queries = _load(_row(q, batch, head, token), is_query, key_width, X, WIDTH)

    end = length + tokens
    oldest = tl.maximum(tl.maximum(length - scoring.window + 1, end - room), 0)
    span = tl.cdiv(end - oldest, most_parts * BLOCK) * BLOCK
    parts = tl.cdiv(end - oldest, span)
    if part >= parts:
        return

    SIZE: tl.constexpr = 4 if X == "float32" else 2
    key_bytes, value_bytes = SIZE * key_width.to(tl.int64), SIZE * value_width.to(tl.int64)
    first_slot = (tile // tiles).to(tl.int64) * room
    keys, values = keys + first_slot * key_bytes, values + first_slot * value_bytes
    mask = mask.to(tl.pointer_type(tl.uint8)) + batch.to(tl.int64) * mask_length

    top, total = tl.full([_QUERIES], _LOWEST, tl.float32), tl.zeros([_QUERIES], tl.float32)
    if (scoring.sinks.to(tl.int64) != 0) & (part == 0):
        top, total = tl.maximum(_sinks(scoring, head, is_query, ARCH), top), total + 1
    sums = tl.zeros([_QUERIES, WIDTH], tl.float32)
    start, lap = oldest + part * span, oldest // room * room
    stop = tl.minimum(start + span, end)
    while start < stop:
        position = start + tl.arange(0, BLOCK)
        slot = tl.where(position - lap < room, position - lap, position - lap - room)
        # New tokens are read from the arguments, so no program waits for the one that writes them.
        new, exists = position - length, position < stop
        key_rows = tl.where(new < 0, keys + slot * key_bytes, _row(k, batch, key_head, new))
        value_rows = tl.where(new < 0, values + slot * value_bytes, _row(v, batch, key_head, new))
        some_keys = _load(key_rows, exists, key_width, X, WIDTH)
        some_values = _load(value_rows, exists, value_width, X, WIDTH)
        is_token = tl.load(mask + position, exists & (position < mask_length), 1) != 0

        scores = _dot(queries, some_keys.T, X, ARCH) * scoring.scale
        if scoring.cap > 0:
            scores = _capped(scores, scoring.cap)
        age = token[:, None] - new[None, :]
        is_seen = (exists & is_token)[None, :] & (age >= 0) & (age < scoring.window)
        higher = tl.maximum(top, tl.max(tl.where(is_seen, scores, _LOWEST), 1))
        weights, shrink = (
            tl.where(is_seen, tl.exp(scores - higher[:, None]), 0),
            tl.exp(top - higher),
        )
        sums = sums * shrink[:, None] + _dot(encode(weights, X, ARCH), some_values, X, ARCH)
        top, total, start = higher, total * shrink + tl.sum(weights, 1), start + BLOCK

    # There are at least as many queries as tokens, so the tiles can share this out.
    if (part == parts - 1) & (first_query < tokens):
        is_new, new_slot = query < tokens, (length + query) % room
        new_keys = _load(_row(k, batch, key_head, query), is_new, key_width, X, WIDTH)
        new_values = _load(_row(v, batch, key_head, query), is_new, value_width, X, WIDTH)
        _store(keys + new_slot * key_bytes, is_new, key_width, new_keys, X)
        _store(values + new_slot * value_bytes, is_new, value_width, new_values, X)

    means = sums / tl.where(total == 0, 1, total)[:, None]
    if parts == 1:
        rows = _row(result, batch, head, token)
        _store(rows, is_query, value_width, encode(means, X, ARCH), X)
        return

    all_means = workspace + tile.to(tl.int64) * most_parts * (_QUERIES * (WIDTH + 1))
    all_logs, at = (
        all_means + most_parts * (_QUERIES * WIDTH),
        part * _QUERIES + query - first_query,
    )
    tl.store(all_means + at[:, None] * WIDTH + tl.arange(0, WIDTH), means, is_query[:, None])
    tl.store(all_logs + at, tl.where(total == 0, _LOWEST, top + tl.log(total)), is_query)
    tl.debug_barrier()
    if tl.atomic_add(arrivals + tile, 1) == parts - 1:
        tl.store(arrivals + tile, 0)
        AT_ONCE: tl.constexpr = max(VECTORS * 4 // WIDTH, 1)
        done, count = part * 0, tl.minimum(group * tokens - first_query, _QUERIES)
        while done < count:
            some = tl.minimum(done + tl.arange(0, AT_ONCE), count - 1)
            bits = encode(_add_parts(all_means, all_logs, some, parts, WIDTH), X, ARCH)
            some += first_query
            targets = _row(result, batch, key_head * group + some % group, some // group)
            _store(targets, done + tl.arange(0, AT_ONCE) < count, value_width, bits, X)
            done += AT_ONCE
