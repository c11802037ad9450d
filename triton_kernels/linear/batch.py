"""The product for many tokens on sm_90, whose tensor cores work on while a warp decodes.

Each warp has its own rows, and all read one copy of x in shared memory. The weights are scaled and
rounded before the product, as dequantizing would: that costs no more for more tokens. If there are
few tiles of rows, several programs each take a part of K.

Tensors broadcast to [sixteens of rows, threads]. workspace.py has the kernels before and after it.
"""

import triton
import triton.language as tl

from .. import hopper, ptx
from ..decode import pairs
from ..decode.operands import address_of, store_bits
from ..decode.terms import Place
from ..facts.arguments import Dense, Divisor, PackedWeight, Tokens
from ..indexing import quotient
from .bundles import matrix_of, store_results, token_at
from .groups import fetch_scales, find_scales, group_in_turn, levels_of, share_scales
from .staging import row_in_tile, staged_row, start_copies


@triton.jit
def _weights(
    levels: tl.tuple, scales: tl.tuple, HAS_OFFSET: tl.constexpr, X: tl.constexpr
) -> tl.tuple:
    """As pairs, from levels that are pairs or floats."""
    floats, weights = (), ()
    for at in tl.static_range(len(levels)):
        floats += (
            (levels[at],) if levels[at].dtype == tl.float32 else pairs.floats_of(levels[at], X)
        )
    if HAS_OFFSET:
        floats = [tl.fma(level, scales[0], scales[1]) for level in floats]
    else:
        floats = [level * scales[0] for level in floats]
    for at in tl.static_range(0, len(floats), 2):
        weights += (ptx.pair_of(floats[at], floats[at + 1], X),)
    return weights


@triton.jit
def _stacked(sums: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    """Every fourth, along a new axis of eights. Triton is slow to compile many single stores."""
    eights = tl.arange(0, len(sums) // 4)[:, None, None]
    stack = sums[FIRST][None, :, :]
    for eight in tl.static_range(1, len(sums) // 4):
        stack = tl.where(eights == eight, sums[4 * eight + FIRST][None, :, :], stack)
    return stack


@triton.jit
def _store_part(
    out: Dense, part: tl.tensor, sums: tl.tuple, tokens: tl.tuple, rows: tl.tuple, end: tl.tensor
) -> None:
    for at in tl.static_range(4):
        row, token = rows[at // 2], tokens[at % 2]
        address = address_of(out, part, token.to(tl.uint32), row)
        store_bits(address, sums[at].to(tl.uint32, bitcast=True), (row < end) & (token >= 0))


@triton.jit
def _start_chunk(
    memory: tl.tensor,
    x: tl.tensor,
    signals: tl.tensor,
    chunk: tl.tensor,
    chunks: tl.tensor,
    thread: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    buffer, wanted = chunk % FORM.x_buffers, (thread == 0) & (chunk < chunks)
    target, source = memory + buffer * FORM.x_bytes, x + chunk * FORM.x_bytes
    hopper.start_bulk_copy(target, source, FORM.x_bytes, signals + 8 * buffer, wanted)


@triton.jit
def linear_batch(
    out: Dense,
    bias: Dense,
    tokens: Tokens,
    arranged: tl.tensor,
    weight: PackedWeight,
    programs_per_bundle: Divisor,
    parts: Divisor,
    is_settled: tl.tensor,
    CONSTANTS: tl.constexpr,
    FETCH: tl.constexpr,
    SCALE: tl.constexpr,
    LEVELS: tl.constexpr,
    FIELDS: tl.constexpr,
    FORM: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """x comes in chunks, through a ring of buffers. Every copy of one is waited for."""
    if is_settled == 0:
        ptx.await_inputs()
    bundle = quotient(tl.program_id(0), programs_per_bundle).to(tl.uint32)
    matrix, is_known, is_empty = matrix_of(tokens, bundle)
    if is_empty:
        return

    thread = tl.arange(0, FORM.warps * 32).to(tl.uint32)[None, :]
    warp, lane, g, t = thread // 32, thread % 32, thread % 32 // 4, thread % 4
    program = tl.program_id(0).to(tl.uint32) - bundle * programs_per_bundle.value
    tile = quotient(program, parts).to(tl.uint32)
    part = program - tile * parts.value
    first_row = (tile * FORM.warps + warp) * (16 * FORM.sixteens)
    upper = 2 * tl.arange(0, FORM.sixteens).to(tl.uint32)[:, None]
    rows = row_in_tile(g, upper, FORM), row_in_tile(g, upper + 1, FORM)
    row_for_scales = row_in_tile(g, upper + t % 2, FORM)  # whose scales this thread finds
    scales_row = tl.minimum(first_row + row_for_scales, weight.rows - 1)
    steps = (weight.columns.to(tl.uint32) - 1) // FORM.step + 1
    step = quotient(part * steps, parts).to(tl.uint32)
    end = tl.where(is_known, quotient((part + 1) * steps, parts).to(tl.uint32), 0)

    source = (weight.codes.address + matrix * weight.codes.stack_stride).to(tl.uint64)
    signals = ptx.shared_start()
    x_memory = signals // 128 * 128 + 256
    memory = x_memory + FORM.x_buffers * FORM.x_bytes + warp * FORM.warp_bytes
    start_copies(memory, source, weight, first_row, step, lane, FORM)
    ptx.end_batch(memory)
    fetched = fetch_scales(weight, matrix, scales_row, step, lane, FETCH, FORM)
    constants = CONSTANTS(weight, matrix, lane, FORM)
    for signal in tl.static_range(FORM.x_buffers):
        hopper.set_up(signals + 8 * signal, thread == 0)
    ptx.after_stores(signals)

    ptx.await_inputs()
    CHUNKS: tl.constexpr = FORM.step // FORM.x_columns
    x = arranged + (bundle.to(tl.int64) * steps + step) * (CHUNKS * FORM.x_bytes)
    chunk, chunks = ptx.constant(0), tl.where(is_known, (end - step) * CHUNKS, 0)
    for ahead in tl.static_range(FORM.x_buffers - 1):
        _start_chunk(x_memory, x, signals, chunk + ahead, chunks, thread, FORM)
    sums, side = (), ptx.constant(0)
    for _ in tl.static_range(4 * FORM.eights):
        sums += (tl.zeros(row_for_scales.shape, tl.float32),)
    while step < end:
        following, other_side, goes_on = fetched, 1 - side, step + 1 < end
        if goes_on:
            following = fetch_scales(weight, matrix, scales_row, step + 1, lane, FETCH, FORM)
            target = memory + other_side * FORM.stage_bytes
            start_copies(target, source, weight, first_row, step + 1, lane, FORM)
        ptx.end_batch(memory)

        stage, left = ptx.after_copies(memory + side * FORM.stage_bytes), ()
        addresses = [
            staged_row(stage, source, weight, first_row, row, step, lane, FORM)
            for row in (rows[0], rows[1], row_for_scales)
        ]
        for column in tl.static_range(0, FORM.step, 4 * FORM.width):
            if column % (2 * FORM.group) == 0:
                place = Place(matrix, scales_row, group_in_turn(t, column // FORM.group // 2))
                bits = fetched[column // FORM.group // 2]
                found = find_scales(
                    weight, place, addresses[2], step, bits, constants, SCALE, LEVELS, FIELDS, FORM
                )
            if column % FORM.group == 0:
                scales = share_scales(found, column // FORM.group)
            e = column + t * FORM.width
            levels = levels_of(weight, addresses, rows, scales, constants, e, LEVELS, FIELDS, FORM)
            above = _weights(levels[0], scales[0], FORM.may_have_offsets and len(found) > 1, FORM.x)
            below = _weights(levels[1], scales[1], FORM.may_have_offsets and len(found) > 1, FORM.x)
            for at in tl.static_range(len(above)):
                left += (above[at], below[at])
            if len(left) == 16:
                buffer = chunk % FORM.x_buffers
                if column % FORM.x_columns < 64:
                    hopper.wait_for(signals + 8 * buffer, chunk // FORM.x_buffers % 2)
                right = x_memory + buffer * FORM.x_bytes
                right += column % FORM.x_columns // 64 * (FORM.x_bytes * 64 // FORM.x_columns)
                sums, left = hopper.start_products(left, right, sums, FORM.x), ()
                # Once all warps are here, none still reads the chunk before.
                if column % FORM.x_columns < 64:
                    later, free = chunk + FORM.x_buffers - 1, ptx.after_stores(x_memory)
                    _start_chunk(free, x, signals, later, chunks, thread, FORM)
                if (column + 4 * FORM.width) % FORM.x_columns == 0:
                    chunk += 1
        ptx.end_reads(memory)
        fetched, side, step = following, other_side, step + 1
    sums = hopper.after_products(sums)
    ptx.end_copies(memory)  # for an unknown expert, no step has waited for the first

    totals = _stacked(sums, 0), _stacked(sums, 1), _stacked(sums, 2), _stacked(sums, 3)
    places = 8 * tl.arange(0, FORM.eights).to(tl.uint32)[:, None, None] + 2 * t
    stored_tokens = token_at(tokens, bundle, places), token_at(tokens, bundle, places + 1)
    stored_rows = [(first_row + row)[None, :, :] for row in rows]
    if parts.value > 1:
        _store_part(out, part, totals, stored_tokens, stored_rows, weight.rows)
    else:
        store_results(
            out,
            bias,
            totals,
            stored_tokens,
            stored_rows,
            weight.rows,
            is_known,
            matrix,
            FORM.x,
            ARCH,
        )
