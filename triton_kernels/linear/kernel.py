"""The product for few tokens, of every packed format as it is stored.

A warp takes a tile of rows, 16 at a time, as the left operand of its tensor core, and 8 tokens at a
time as the right. It goes along K in steps. The codes enter exactly, and each group's sum is
scaled in float32. Several warps may share a tile's steps; their sums are added in a fixed order.

Tensors broadcast to [eights of tokens, sixteens of rows, threads]. groups.py has the other terms.
"""

import triton
import triton.language as tl

from .. import ptx
from ..conversions import from_bits
from ..decode.pairs import twice
from ..decode.terms import Place
from ..facts.arguments import Divisor, PackedWeight, Tokens
from ..indexing import quotient
from . import indexed
from .bundles import matrix_of, member_of, store_results, token_at
from .groups import fetch_scales, find_scales, group_in_turn, levels_of, share_scales
from .staging import row_in_tile, staged_row, start_copies


@triton.jit
def _load_x(
    x: tl.tensor,
    step: tl.tensor,
    columns: tl.tensor,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """A thread's part of each span of some groups of a step, with zeros past the row's end."""
    groups, column = (), step * FORM.step
    left = (columns - column).to(tl.int32, bitcast=True)
    for group in tl.static_range(FIRST, END):
        spans = ()
        for at in tl.static_range(group * FORM.group, (group + 1) * FORM.group, 4 * FORM.width):
            spans += (ptx.load_words(x + 2 * column + 2 * at, at < left, FORM.width // 2),)
        groups += (spans,)
    return groups


@triton.jit
def _load_later_x(
    x: tl.tensor,
    step: tl.tensor,
    parts: tl.tensor,
    columns: tl.tensor,
    GROUP: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Into the registers that a group has just left. The count runs on into the next step."""
    NEXT: tl.constexpr = GROUP - FORM.groups
    loaded = ()
    if NEXT < 0:
        loaded = _load_x(x, step, columns, GROUP, GROUP + 1, FORM)
    elif FORM.groups_ahead > NEXT:
        loaded = _load_x(x, step + parts, columns, NEXT, NEXT + 1, FORM)
    return loaded


@triton.jit
def _add_group(
    sums: tl.tuple,
    weight: PackedWeight,
    addresses: tl.tuple,
    rows: tl.tuple,
    found: tl.tuple,
    constants: tl.tuple,
    xs: tl.tuple,
    t: tl.tensor,
    GROUP: tl.constexpr,
    LEVELS: tl.constexpr,
    FIELDS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """`addresses` and `rows` start with the upper and lower row's. `found` is of one turn."""
    scales = share_scales(found, GROUP)
    SPANS: tl.constexpr = FORM.group // (4 * FORM.width)
    HAS_OFFSET: tl.constexpr = FORM.may_have_offsets and len(scales[0]) > 1
    zero, ones = tl.zeros(t.shape, tl.float32), ptx.constant(twice(1, FORM.x))
    dots, x_sums = (zero, zero, zero, zero), (zero, zero, zero, zero)
    for span in tl.static_range(GROUP * SPANS, (GROUP + 1) * SPANS):
        e = (4 * span + t) * FORM.width
        levels = levels_of(weight, addresses, rows, scales, constants, e, LEVELS, FIELDS, FORM)
        for at in tl.static_range(0, len(levels[0]), 2):
            left = levels[0][at], levels[1][at], levels[0][at + 1], levels[1][at + 1]
            right = xs[GROUP][span % SPANS][at], xs[GROUP][span % SPANS][at + 1]
            dots = ptx.mma(left, right, dots, FORM.x)
            if HAS_OFFSET:
                x_sums = ptx.mma((ones, ones, ones, ones), right, x_sums, FORM.x)
    added_up = ()
    for at in tl.static_range(4):
        total = _fma(dots[at], scales[at // 2][0], sums[at])
        if HAS_OFFSET:
            total = _fma(x_sums[at], scales[at // 2][1], total)
        added_up += (total,)
    return added_up


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.fma(tl.broadcast_to(a, c.shape), tl.broadcast_to(b, c.shape), c)


@triton.jit
def _sum_of_warps(
    sums: tl.tuple, memory: tl.tensor, first: tl.tensor, parts: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """`memory` and `first` are the shared memory of this warp, and of its tile's first."""
    tiles = tl.arange(0, FORM.eights)[:, None, None] * FORM.sixteens
    place = (tiles + tl.arange(0, FORM.sixteens)[None, :, None]).to(tl.uint32) * 512
    for at in tl.static_range(4):
        ptx.store_shared(memory + place + 128 * at, sums[at])
    address, totals = ptx.after_stores(first) + place, ()
    ptx.leave_if(memory != first)
    for _ in tl.static_range(4):
        totals += (tl.zeros(sums[0].shape, tl.float32),)
    while parts > 0:
        added = ()
        for at in tl.static_range(4):
            added += (totals[at] + from_bits(ptx.load_shared(address + 128 * at, 4)),)
        totals, address, parts = added, address + FORM.warp_bytes, parts - 1
    return totals


@triton.jit
def linear(
    tokens: Tokens,
    members: tl.tuple,
    programs_per_bundle: Divisor,
    halvings: tl.tensor,
    is_settled: tl.tensor,
    CONSTANTS: tl.constexpr,
    FETCH: tl.constexpr,
    SCALE: tl.constexpr,
    LEVELS: tl.constexpr,
    FIELDS: tl.constexpr,
    FORM: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """2 ** `halvings` warps share a tile."""
    if is_settled == 0:
        ptx.await_inputs()
    bundle = quotient(tl.program_id(0), programs_per_bundle).to(tl.uint32)
    matrix, is_known, is_empty = matrix_of(tokens, bundle)
    if is_empty:
        return

    thread = tl.arange(0, FORM.warps * 32).to(tl.uint32)[None, None, :]
    warp, lane, g, t = thread // 32, thread % 32, thread % 32 // 4, thread % 4
    program = tl.program_id(0).to(tl.uint32) - bundle * programs_per_bundle.value
    member = member_of(members, program)
    weight, program = member.weight, program - member.first_program
    parts, step = 1 << halvings, warp & (1 << halvings) - 1
    first_row = (program * FORM.warps + warp >> halvings) * (16 * FORM.sixteens)
    eights = 8 * tl.arange(0, FORM.eights).to(tl.uint32)[:, None, None]
    upper = 2 * tl.arange(0, FORM.sixteens).to(tl.uint32)[None, :, None]
    rows = row_in_tile(g, upper, FORM), row_in_tile(g, upper + 1, FORM)
    row_for_scales = row_in_tile(g, upper + t % 2, FORM)  # whose scales this thread finds
    scales_row = tl.minimum(first_row + row_for_scales, weight.rows - 1)

    source = (weight.codes.address + matrix * weight.codes.stack_stride).to(tl.uint64)
    shared = ptx.shared_start()
    memory = shared + warp * FORM.warp_bytes
    start_copies(memory, source, weight, first_row, step, lane, FORM)
    ptx.end_batch(memory)
    fetched = fetch_scales(weight, matrix, scales_row, step, lane, FETCH, FORM)
    constants = CONSTANTS(weight, matrix, lane, FORM)
    token = tl.maximum(token_at(tokens, bundle, eights + g), 0)
    x = tokens.x + quotient(token, tokens.per_row) * tokens.x_stride + t * (2 * FORM.width)

    columns = weight.columns.to(tl.uint32)
    rounds = tl.where(is_known, (columns - 1) // FORM.step + parts >> halvings, 0)
    zero = tl.zeros((FORM.eights, FORM.sixteens, 32 * FORM.warps), tl.float32)
    sums, side = (zero, zero, zero, zero), ptx.constant(0)
    ptx.await_inputs()
    xs_ahead = _load_x(x, step, columns, 0, FORM.groups_ahead, FORM)
    if FORM.indexed:
        room = shared + FORM.warps * FORM.warp_bytes
        entries = indexed.fill_entries(room, weight, matrix, scales_row, thread, parts, FORM)
    while rounds > 0:
        xs = xs_ahead + _load_x(x, step, columns, FORM.groups_ahead, FORM.groups_held, FORM)
        following, other_side = fetched, (FORM.stages - 1) * FORM.stage_bytes - side
        if rounds > 1:
            following = fetch_scales(weight, matrix, scales_row, step + parts, lane, FETCH, FORM)
            if FORM.stages == 2:
                target = memory + other_side
                start_copies(target, source, weight, first_row, step + parts, lane, FORM)
        ptx.end_batch(memory)

        stage = ptx.after_copies(memory + side, FORM.stages - 1)
        addresses = [
            staged_row(stage, source, weight, first_row, row, step, lane, FORM)
            for row in (rows[0], rows[1], row_for_scales)
        ]
        if FORM.indexed:
            offsets = indexed.offsets_of(fetched, weight)
        for group in tl.static_range(FORM.groups):
            if not FORM.indexed and group % 2 == 0:
                place, bits = (
                    Place(matrix, scales_row, group_in_turn(t, group // 2)),
                    fetched[group // 2],
                )
                found = find_scales(
                    weight, place, addresses[2], step, bits, constants, SCALE, LEVELS, FIELDS, FORM
                )
            if FORM.indexed:
                sums = indexed.add_span(
                    sums, addresses[:2], entries, offsets, xs[group][0], t, group, FORM
                )
            else:
                sums = _add_group(
                    sums,
                    weight,
                    addresses,
                    rows,
                    found,
                    constants,
                    xs,
                    t,
                    group,
                    LEVELS,
                    FIELDS,
                    FORM,
                )
            xs += _load_later_x(x, step, parts, columns, group + FORM.groups_held, FORM)
        ptx.end_reads(memory)
        if FORM.stages == 1 and rounds > 1:  # the next round ends this batch
            start_copies(memory, source, weight, first_row, step + parts, lane, FORM)
        fetched, xs_ahead = following, xs[FORM.groups :]
        side, step, rounds = other_side, step + parts, rounds - 1
    ptx.end_copies(memory)  # for an unknown expert, no round has waited for the first

    is_first = warp & parts - 1 == 0
    if parts > 1:
        first = memory - (warp & parts - 1) * FORM.warp_bytes
        sums = _sum_of_warps(sums, memory + 4 * lane, first + 4 * lane, parts, FORM)
    stored_tokens = (
        token_at(tokens, bundle, eights + 2 * t),
        token_at(tokens, bundle, eights + 2 * t + 1),
    )
    rows = first_row + rows[0], first_row + rows[1]
    end = tl.where(is_first, weight.rows, 0)
    out, bias = member.out, member.bias
    store_results(out, bias, sums, stored_tokens, rows, end, is_known, matrix, FORM.x, ARCH)
