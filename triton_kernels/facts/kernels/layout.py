"""How a variant of the product lays out its work and its shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..codes import INDEXED_GROUPS_PER_WARP, LINEAR_STEP
from ..formats import row_with
from ..rows import up
from .row import Tile

MOST_SHARED_BYTES = 99 * 1024  # of a program, on every GPU from sm_80 on


class ProductVariant(NamedTuple):
    """The fields from `group` on are those of a Product in rows.py."""

    decoder: str
    x: str
    tokens: int  # that a program takes
    group: int
    bits: int = 0
    down: bool = False
    nested: bool = False
    fp8: bool = False
    indexed: bool = False


@dataclass(frozen=True)
class Layout:
    """The fields of its variant, and what follows from them and the tile."""

    x: str
    group: int
    bits: int
    down: bool
    nested: bool
    fp8: bool
    indexed: bool
    is_batch: bool
    is_single: bool
    packs_rows: bool
    may_have_offsets: bool  # what comes with a group's scale is added to its weights
    alignment: int
    block_elements: int
    block_bytes: int

    warps: int
    eights: int  # of tokens, for each warp
    sixteens: int  # of rows
    width: int  # the neighbouring elements that a thread decodes at once
    step: int  # columns
    spans: int  # in a step
    groups: int  # likewise
    groups_held: int  # whose x is in registers at a time
    groups_ahead: int  # of those, the ones that the step before loads
    step_bytes: int  # of a row; 0 if the weight's bits decide
    skewed: bool  # a step may start anywhere, so its copy starts up to 15 bytes earlier
    lines: int  # that are copied for a step
    pieces: int  # of 16 bytes, in each
    pitch: int  # between the lines' copies
    word_step: int  # between the words of a row
    stage_bytes: int
    stages: int
    warp_bytes: int  # its stages, and later the sums that it shares
    x_columns: int  # of a chunk, if x goes through shared memory
    x_bytes: int
    x_buffers: int
    for_product: bool = True

    @property
    def shared_bytes(self) -> int:
        entries = self.indexed * INDEXED_GROUPS_PER_WARP * 16 * 4
        ahead = 2 * self.pitch  # decoders may read a little too far
        x = self.is_batch * (256 + self.x_buffers * self.x_bytes)  # after signals, and aligned
        squares = self.is_single * 128  # for a norm
        return x + self.warps * (self.warp_bytes + entries + squares) + ahead


def layout_of(variant: ProductVariant, tile: Tile) -> Layout:
    """The tile's `repeats` is the sixteens of rows that a warp takes."""
    warps, depth, sixteens, _, stages = tile
    row, is_single, is_batch = row_with(variant.decoder), variant.tokens == 1, variant.tokens > 32
    elements, size = (row.block.elements, row.block.size) if row.block else (8, variant.bits or 8)
    skewed = bool(row.block) and size % 16 != 0
    step_bytes = LINEAR_STEP // elements * size
    groups = LINEAR_STEP // variant.group
    ahead, x_columns = groups * depth // 4, LINEAR_STEP // depth
    # Pitches are such that the threads of a warp read different banks.
    if row.packs_rows:
        lines, pieces, pitch = LINEAR_STEP, 1, 16
    elif variant.down:
        lines, pieces, pitch = step_bytes // 4, 4 * sixteens, 64 * sixteens + 32
    else:
        lines, pieces = 16 * sixteens, up(step_bytes + skewed * (16 - row.alignment), 16)
        pitch = 16 * (pieces | 1)
    # An unaligned read takes in the next word, which must not be of a copy that is under way.
    stage_bytes = pitch * lines + 16 * skewed
    return Layout(
        **{
            name: getattr(variant, name)
            for name in ("x", "group", "bits", "down", "nested", "fp8", "indexed")
        },
        is_batch=is_batch,
        is_single=is_single,
        packs_rows=row.packs_rows,
        may_have_offsets=row.has_biases or bool(row.block),
        alignment=row.alignment,
        block_elements=elements,
        block_bytes=size,
        warps=warps,
        eights=variant.tokens // 8,
        sixteens=sixteens,
        width=min(variant.group, 32) // 4,
        step=LINEAR_STEP,
        spans=LINEAR_STEP // min(variant.group, 32),
        groups=groups,
        groups_held=2 if groups == 2 else ahead,  # one at a time is a tenth slower there
        groups_ahead=ahead,
        step_bytes=step_bytes if row.block or variant.bits else 0,
        skewed=skewed,
        lines=lines,
        pieces=pieces,
        pitch=pitch,
        word_step=pitch if variant.down else 4,
        stage_bytes=stage_bytes,
        stages=stages,
        warp_bytes=max(stages * stage_bytes, 0 if is_batch else 64 * variant.tokens * sixteens),
        x_columns=x_columns,
        x_bytes=is_batch * variant.tokens * x_columns * 2,
        x_buffers=max(depth, 2),
    )
