"""A warp copies the codes of its rows for one step to shared memory, where any thread can read any.

So memory is read in whole lines, whatever the format, and while the step before is worked on.
"""

import triton
import triton.language as tl

from .. import ptx
from ..facts.arguments import PackedWeight


@triton.constexpr_function
def _lanes_per_line(pieces: int) -> int:
    return min(8, 1 << (pieces - 1).bit_length())


@triton.jit
def _step_bytes(weight: PackedWeight, FORM: tl.constexpr) -> tl.tensor:
    return ptx.constant(FORM.step_bytes) if FORM.step_bytes else FORM.step // 8 * weight.bits


@triton.jit
def _start_copies(
    target: tl.tensor,
    matrix: tl.tensor,
    weight: PackedWeight,
    first_row: tl.tensor,
    step: tl.tensor,
    lane: tl.tensor,
    FORM: tl.constexpr,
    left_out: tl.tensor = None,
) -> None:
    """A line is a row, or if the form runs `down`, a word of each row. Past the ends come zeros."""
    codes, size = weight.codes, _step_bytes(weight, FORM)
    if FORM.packs_rows:
        stride, first_line, lines = codes.column_stride, step * FORM.step, weight.columns
        first_byte, length = first_row // 2, weight.rows // 2
    elif FORM.down:
        stride, first_line = codes.column_stride, step * (size // 4)
        lines = tl.minimum(weight.row_bytes // 4, first_line + size // 4)
        first_byte, length = first_row * 4, weight.rows * 4
    else:
        stride, first_line, lines = codes.row_stride, first_row, weight.rows
        first_byte = step * size
        length = (
            weight.row_bytes if FORM.step_bytes else tl.minimum(weight.row_bytes, first_byte + size)
        )
    stride, lines = stride.to(tl.uint32), lines.to(tl.uint32)

    for first in tl.static_range(0, FORM.pieces, 8):
        piece = first + lane % _lanes_per_line(FORM.pieces - first)
        lanes_line = lane // _lanes_per_line(FORM.pieces - first)
        if FORM.packs_rows:  # in the order from which `load_transposed` gives a thread 8 neighbours
            lanes_line = lane % 8 // 2 * 8 + lane // 8 * 2 + lane % 2
        byte = first_byte + 16 * piece
        start = matrix + ((first_line + lanes_line) * stride + byte)
        for top in tl.static_range(0, FORM.lines, 32 // _lanes_per_line(FORM.pieces - first)):
            line, source = top + lanes_line, start + top * stride
            wanted = (piece < FORM.pieces) & (line < FORM.lines)
            exists = first_line + line < lines
            if FORM.packs_rows:
                place = target + (top + lane) * FORM.pitch
            else:
                place = target + line * FORM.pitch + 16 * piece
            left = (length - byte).to(tl.int32, bitcast=True)
            if FORM.skewed:
                left += (source % 16).to(tl.int32)
                source = source // 16 * 16
            if left_out is not None:
                wanted &= source != left_out
            ptx.start_copy(place, source, exists & (left > 0), wanted)


@triton.jit
def start_copies(
    target: tl.tensor,
    matrix: tl.tensor,
    weight: PackedWeight,
    first_row: tl.tensor,
    step: tl.tensor,
    lane: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """A skewed row's last piece may take in the next row's start. Nothing follows the last row."""
    last = (weight.rows - 1) * weight.codes.row_stride.to(tl.uint32)
    if FORM.skewed and (matrix.to(tl.uint32) + last + weight.row_bytes) % 16 != 0:
        last_row = matrix + ptx.anew(last)
        end, line = last_row + weight.row_bytes, weight.rows - 1 - first_row
        _start_copies(target, matrix, weight, first_row, step, lane, FORM, end // 16 * 16)
        # The last piece goes by bytes, since even a partial `cp.async` counts as reading all 16.
        source = end // 16 * 16 + lane
        offset = (source - (last_row + step * FORM.step_bytes) // 16 * 16).to(tl.uint32)
        wanted = (source < end) & (line < FORM.lines) & (offset < 16 * FORM.pieces)
        ptx.copy_byte(target + line * FORM.pitch + offset, source, wanted)
    else:
        _start_copies(target, matrix, weight, first_row, step, lane, FORM)


@triton.jit
def row_in_tile(g: tl.tensor, index: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Of the rows that quad `g` works on. With AWQ they are the four that share half a word."""
    return g // 2 * 8 + 2 * index + g % 2 if FORM.packs_rows else 8 * index + g


@triton.jit
def staged_row(
    stage: tl.tensor,
    matrix: tl.tensor,
    weight: PackedWeight,
    first_row: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    lane: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Where the copy of a tile's row starts. With AWQ, the line that this thread names."""
    if FORM.packs_rows:
        address = stage + lane * FORM.pitch
    elif FORM.down:
        address = stage + row * 4
    else:
        address = stage + row * FORM.pitch
    if FORM.skewed:
        start = matrix.to(tl.uint32) + (first_row + row) * weight.codes.row_stride.to(tl.uint32)
        address += (start + step * (FORM.step_bytes % 16)) % 16
    return address
