"""The product for one token, which can also do the small steps before and after it.

As in kernel.py, but the tensor core's eight tokens stand for eight spans of the one. So a warp
loads a step's x just once, and a span's sums reach only the thread that has found their scale.

Tensors broadcast to [sixteens of rows, threads]. groups.py has the other terms.
"""

import triton
import triton.language as tl

from .. import ptx
from ..conversions import decode, encode, from_bits
from ..decode.operands import address_of, load_if, store_bits
from ..decode.pairs import twice
from ..decode.terms import Place
from ..facts.arguments import Divisor, Gate, Norm, PackedWeight, Tokens
from ..indexing import quotient
from . import prologue
from .bundles import bias_of, matrix_of, member_of
from .groups import find_scales, levels_of
from .staging import row_in_tile, staged_row, start_copies


@triton.jit
def _kept_groups(t: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Of every eight spans, a thread keeps the sums of two. These are their groups in a step."""
    groups = ()
    for first in tl.static_range(0, FORM.spans, 8):
        for side in tl.static_range(2 if FORM.groups == FORM.spans else 1):
            groups += ((first + 2 * t + side) // (FORM.spans // FORM.groups),)
    return groups


@triton.jit
def _fetch_scales(
    weight: PackedWeight,
    matrix: tl.tensor,
    rows: tl.tuple,
    step: tl.tensor,
    t: tl.tensor,
    FETCH: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Of each kept group, for the upper and then the lower row."""
    last, groups, fetched = (
        (weight.columns.to(tl.uint32) - 1) // FORM.group,
        _kept_groups(t, FORM),
        (),
    )
    for at in tl.static_range(2 * len(groups)):
        unit = tl.minimum(step * FORM.groups + groups[at // 2], last)
        fetched += (t if FETCH is None else FETCH(weight, Place(matrix, rows[at % 2], unit), FORM),)
    return fetched


@triton.jit
def _add_eight_spans(
    sums: tl.tuple,
    weight: PackedWeight,
    addresses: tl.tuple,
    rows: tl.tuple,
    found: tl.tuple,
    constants: tl.tuple,
    x: tl.tuple,
    t: tl.tensor,
    FIRST: tl.constexpr,
    LEVELS: tl.constexpr,
    FIELDS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """`found` has the scales of this thread's one or two groups among them."""
    zero, ones = tl.zeros(rows[0].shape, tl.float32), ptx.constant(twice(1, FORM.x))
    HAS_OFFSET: tl.constexpr = FORM.may_have_offsets and len(found[0]) > 1
    HAS_ZERO_POINT: tl.constexpr = not FORM.may_have_offsets and len(found[0]) > 1
    kept, scales = (), found[:2]
    for span in tl.static_range(8):
        if HAS_ZERO_POINT and span % (FORM.spans // FORM.groups) == 0:
            scales = (
                (ptx.from_quad(found[2 * span % len(found)][1], span // 2),),
                (ptx.from_quad(found[2 * span % len(found) + 1][1], span // 2),),
            )
        e = (4 * (FIRST + span) + t) * FORM.width
        levels = levels_of(weight, addresses, rows, scales, constants, e, LEVELS, FIELDS, FORM)
        dots = zero, zero, zero, zero
        for at in tl.static_range(0, len(x), 2):
            left = levels[0][at], levels[1][at], levels[0][at + 1], levels[1][at + 1]
            dots = ptx.mma(left, (x[at], x[at + 1]), dots, FORM.x)
        upper, lower = dots[span % 2], dots[2 + span % 2]
        if span >= 2:
            upper = tl.where(t == span // 2, upper, kept[2 * span - 4])
            lower = tl.where(t == span // 2, lower, kept[2 * span - 3])
        kept += (upper, lower)

    x_sums = zero, zero, zero, zero
    for at in tl.static_range(0, len(x) * HAS_OFFSET, 2):
        x_sums = ptx.mma((ones, ones, ones, ones), (x[at], x[at + 1]), x_sums, FORM.x)
    for at in tl.static_range(4):  # the two rows take turns
        total = tl.fma(kept[12 + at], found[at % len(found)][0], sums[0])
        if HAS_OFFSET:
            total = tl.fma(x_sums[at // 2], found[at % len(found)][1], total)
        sums = sums[1], total
    return sums


@triton.jit
def _sum_of_warps(
    total: tl.tensor, memory: tl.tensor, part: tl.tensor, parts: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """For the first warp of a tile. `memory` is this thread's."""
    place = memory + 128 * tl.arange(0, FORM.sixteens).to(tl.uint32)[:, None]
    ptx.store_shared(place, total)
    place = ptx.after_stores(place - part * FORM.warp_bytes)
    ptx.leave_if(part != 0)
    for other in tl.static_range(1, FORM.warps):
        address = place + tl.minimum(other, parts - 1) * FORM.warp_bytes
        total += tl.where(other < parts, from_bits(ptx.load_shared(address, 4)), 0)
    return total


@triton.jit
def linear_single(
    tokens: Tokens,
    members: tl.tuple,
    programs_per_bundle: Divisor,
    halvings: tl.tensor,
    is_settled: tl.tensor,
    norm: Norm,
    gate: Gate,
    residual: tl.tensor,
    CONSTANTS: tl.constexpr,
    FETCH: tl.constexpr,
    SCALE: tl.constexpr,
    LEVELS: tl.constexpr,
    FIELDS: tl.constexpr,
    FORM: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A bundle is one token. 2 ** `halvings` warps share a tile."""
    if is_settled == 0:
        ptx.await_inputs()
    token = quotient(tl.program_id(0), programs_per_bundle).to(tl.uint32)
    matrix, is_known, _ = matrix_of(tokens, token)
    thread = tl.arange(0, FORM.warps * 32).to(tl.uint32)[None, :]
    warp, lane, g, t = thread // 32, thread % 32, thread % 32 // 4, thread % 4
    program = tl.program_id(0).to(tl.uint32) - token * programs_per_bundle.value
    member = member_of(members, program)
    weight, program = member.weight, program - member.first_program
    parts, part = 1 << halvings, warp & (1 << halvings) - 1
    first_row = (program * FORM.warps + warp >> halvings) * (16 * FORM.sixteens)
    upper = 2 * tl.arange(0, FORM.sixteens).to(tl.uint32)[:, None]
    rows = row_in_tile(g, upper, FORM), row_in_tile(g, upper + 1, FORM)
    scales_rows = [tl.minimum(first_row + row, weight.rows - 1) for row in rows]
    columns = weight.columns.to(tl.uint32)
    rounds = tl.where(is_known, (columns - 1) // FORM.step + parts >> halvings, 0)

    source = (weight.codes.address + matrix * weight.codes.stack_stride).to(tl.uint64)
    shared = ptx.shared_start()
    memory = shared + warp * FORM.warp_bytes
    for ahead in tl.static_range(FORM.stages):
        if ahead < rounds:
            target = memory + ahead * FORM.stage_bytes
            start_copies(target, source, weight, first_row, part + ahead * parts, lane, FORM)
        ptx.end_batch(memory)
    fetched = _fetch_scales(weight, matrix, scales_rows, part, t, FETCH, FORM)
    constants = CONSTANTS(weight, matrix, lane, FORM)
    row = first_row + row_in_tile(g, upper + t % 2, FORM)  # whose result this thread stores
    stores = (row < weight.rows) & (t < 2) & (part == 0)
    bias = bias_of(member.bias, stores & is_known, matrix, row, FORM.x)

    ptx.await_inputs()
    x_row = quotient(token, tokens.per_row)
    x, other = tokens.x + x_row * tokens.x_stride, prologue.other_operand(norm, gate, x_row)
    loaded = prologue.load_step(x, other, part, lane, columns, FORM)
    has_residual = residual.to(tl.uint64) != 0
    added = load_if(stores & has_residual, residual + 2 * (token * weight.rows + row), 2)
    room = shared + FORM.warps * FORM.warp_bytes
    inverse = prologue.inverse_of_norm(norm, x, room, thread, columns, FORM)

    zero = tl.zeros(row.shape, tl.float32)
    sums, side, step, groups = (zero, zero), ptx.constant(0), part, _kept_groups(t, FORM)
    while rounds > 0:
        xs = prologue.applied(loaded[0], loaded[1], inverse, norm, gate, FORM.x)
        loaded, following = prologue.load_step(x, other, step + parts, lane, columns, FORM), fetched
        if rounds > 1:
            following = _fetch_scales(weight, matrix, scales_rows, step + parts, t, FETCH, FORM)

        stage, found = ptx.after_copies(memory + side, FORM.stages - 1), ()
        addresses = [
            staged_row(stage, source, weight, first_row, half, step, lane, FORM) for half in rows
        ]
        for at in tl.static_range(len(fetched)):
            place, address = Place(matrix, scales_rows[at % 2], groups[at // 2]), addresses[at % 2]
            found += (
                find_scales(
                    weight,
                    place,
                    address,
                    step,
                    fetched[at],
                    constants,
                    SCALE,
                    LEVELS,
                    FIELDS,
                    FORM,
                ),
            )
        for first in tl.static_range(0, FORM.spans, 8):
            sums = _add_eight_spans(
                sums,
                weight,
                addresses,
                rows,
                found[first // 2 : first // 2 + 4],
                constants,
                xs[first // 4 : first // 4 + FORM.width // 2],
                t,
                first,
                LEVELS,
                FIELDS,
                FORM,
            )
        ptx.end_reads(memory)
        if rounds > FORM.stages:
            later = step + FORM.stages * parts
            start_copies(memory + side, source, weight, first_row, later, lane, FORM)
        ptx.end_batch(memory)
        side = tl.where(side == FORM.warp_bytes - FORM.stage_bytes, 0, side + FORM.stage_bytes)
        fetched, step, rounds = following, step + parts, rounds - 1

    # Neighbours trade halves, so that each is left with one row.
    is_lower = t % 2 == 1
    total = tl.where(is_lower, sums[1], sums[0])
    total += ptx.from_lane(tl.where(is_lower, sums[0], sums[1]), lane ^ 1)
    total += ptx.from_lane(total, lane ^ 2)
    if parts > 1:
        total = _sum_of_warps(total, memory + 4 * lane, part, parts, FORM)
    bits = encode(total + bias, FORM.x, ARCH)
    if has_residual:
        total = decode(bits, FORM.x, ARCH).to(tl.float32) + decode(added, FORM.x, ARCH)
        bits = encode(total, FORM.x, ARCH)
    store_bits(address_of(member.out, 0, token, row), bits, stores)
