"""Tile configurations: the flat list of candidates, and the winners of benchmarks/tune.py."""

from __future__ import annotations

import json
from itertools import product
from pathlib import Path
from typing import NamedTuple

from .facts.codes import LINEAR_WARPS, REQUANTIZED_AT_ONCE
from .facts.dtypes import WIDTHS
from .facts.formats import row_with
from .facts.variants import (
    Attend,
    Chain,
    ChooseExperts,
    Columns,
    Decode,
    Encode,
    Linear,
    LinearBatch,
    LinearSingle,
    Looping,
    Paired,
    Requantize,
    Resident,
    Runs,
    Truncate,
    Variant,
    name_of,
)
from .linear.layout import MOST_SHARED_BYTES, layout_of


class Tile(NamedTuple):
    """The share of one GPU program."""

    warps: int
    # Vectors that a thread has in flight. Linear: quarters of a step's x. LinearBatch: the chunks
    # in which a step's x comes. LinearSingle and Attend: stages of loads.
    depth: int
    # Columns: the most rows that share one load of scales. Decode: a patch's height. Resident and
    # Looping: the parts of a block that are handled one after another. Linear: the sixteens of rows
    # that a warp takes. Attend: the keys that it takes at a time.
    repeats: int = 1
    registers: int = 0  # the most that a thread may have, if it matters


CANDIDATES: list[tuple[type, Tile]] = [
    *product(
        (Runs, Paired, Chain), (Tile(*sizes) for sizes in product((2, 4, 8), (1, 2, 4, 8, 16, 32)))
    ),
    *((Columns, Tile(*sizes)) for sizes in product((2, 4, 8), (2, 4, 8), (8, 16, 32, 64))),
    *(
        (Resident, Tile(warps, depth, parts))
        for warps in (2, 4, 8, 16, 32)
        for depth, parts in [(2, 1), (4, 1), (8, 1), (16, 1), (4, 2), (4, 4), (8, 8), (16, 16)]
        if warps * depth <= 128
    ),
    *((Looping, Tile(*sizes)) for sizes in product((2, 4, 8, 16, 32), (1, 2, 4, 8), (1, 2, 4))),
    *((Encode, Tile(*sizes)) for sizes in product((2, 4, 8), (2, 4))),
    *((Decode, Tile(*sizes)) for sizes in product((4, 8), (1, 2, 4))),
    *((Decode, Tile(warps, 1, height)) for warps, height in product((4, 8), (2, 4, 8, 32))),
    *(
        (Linear, Tile(LINEAR_WARPS, depth, *rest))
        for depth in (1, 2, 4)
        for rest in [(1, 128), (1, 255), (2, 128), (2, 255)]
    ),
]

WINNERS_FILE = Path(__file__).with_name("tiles.json")
winners = {key: Tile(*tile) for key, tile in json.loads(WINNERS_FILE.read_text()).items()}


def tuning_key(variant: Variant) -> str:
    """Variants that move the same bytes with about the same arithmetic share a tile."""
    fields = variant._asdict()
    fields |= {name: 8 * WIDTHS[fields[name]] for name in ("x", "out") if name in fields}
    ignored = ["rank", "slots", "zero", "result", "looks_up"] + ["scale"] * (
        not fields.get("quantizes")
    )
    fields |= {
        name: default for name, default in variant._field_defaults.items() if name in ignored
    }
    return name_of(type(variant)(**fields))


def _suits(variant: Variant, tile: Tile) -> bool:
    if isinstance(variant, Decode):
        return tile.repeats == 1 if variant.rows == 1 else tile.depth == 1
    if isinstance(variant, Linear):
        layout = layout_of(variant, tile.warps, tile.depth, tile.repeats)
        fits = layout.shared_bytes <= MOST_SHARED_BYTES and layout.groups_ahead > 0
        # Fewer registers would spill, and more would only keep a second program off the core.
        registers = 128 if variant.tokens * tile.repeats <= 16 else 255
        sixteens = 2 if layout.packs_rows else 1 if layout.indexed else tile.repeats
        return fits and tile.registers == registers and tile.repeats == sixteens
    if not isinstance(variant, Resident | Looping | Encode):
        return True
    parts_fit = (
        isinstance(variant, Looping) or variant.span >= 8 * tile.repeats or tile.repeats == 1
    )
    return parts_fit and 32 * tile.warps * tile.depth * variant.lanes >= variant.span


def candidates_of(variant: Variant) -> list[Tile]:
    return [tile for kind, tile in CANDIDATES if kind is type(variant) and _suits(variant, tile)]


def _untuned(variant: Variant) -> Tile:
    if isinstance(variant, Decode):
        return Tile(4, 2 if variant.aligned and variant.rows == 1 else 1, min(variant.rows, 4))
    if isinstance(variant, Encode):
        return Tile(4, 2 if variant.span in (16, 256) else 4)  # a search needs many registers
    if isinstance(variant, Linear):
        depth, repeats = 4 if variant.tokens == 8 else 2, 2 if variant.tokens > 16 else 1
        return max(
            candidates_of(variant), key=lambda tile: (tile.depth == depth, tile.repeats == repeats)
        )
    if isinstance(variant, LinearBatch):  # 128 rows. With 64 tokens, two programs may share a core
        if row_with(variant.decoder).packs_rows:
            return Tile(4, 1, 2, 255)
        return Tile(8, 4 if variant.tokens > 128 else 1, 1, 128 if variant.tokens == 64 else 255)
    if isinstance(variant, LinearSingle):  # a third program on a core would leave others idle
        if row_with(variant.decoder).packs_rows:
            return Tile(LINEAR_WARPS, 2, 2, 255)
        return Tile(LINEAR_WARPS, 2, 1, 128)
    if isinstance(variant, Requantize):
        return Tile(REQUANTIZED_AT_ONCE // 8 // 32, 1)
    if isinstance(variant, ChooseExperts):
        return Tile(1, 1)
    if isinstance(variant, Truncate):
        return Tile(8, 4)
    if isinstance(variant, Attend):
        row_bytes = variant.width * WIDTHS[variant.dtype]
        return Tile(8, 3 if row_bytes <= 1024 else 1, max(16, min(64, 16384 // row_bytes)))
    tile = Tile(4, 4, 16 if isinstance(variant, Columns) else 1)
    while not _suits(variant, tile):
        tile = tile._replace(warps=2 * tile.warps)
    return tile


def tile_of(variant: Variant) -> Tile:
    return winners.get(tuning_key(variant)) or _untuned(variant)
