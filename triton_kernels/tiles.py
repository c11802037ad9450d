"""Tile configurations: the flat list of candidates, and the winners of benchmarks/tune.py."""

from __future__ import annotations

import json
from itertools import product
from pathlib import Path
from typing import NamedTuple

from .variants import Chain, Dynamic, Packed, Variant, lanes_of


class Tile(NamedTuple):
    warps: int
    depth: int  # vectors that a thread has in flight
    # Affine: the most rows that share one load of scales. Packed: patch height. Dynamic: parts.
    repeats: int = 1


CANDIDATES: list[tuple[str, Tile]] = [
    *(
        (kernel, Tile(warps, depth))
        for kernel in (
            *("affine-runs", "affine-straddling", "affine-paired", "chain-vector"),
            *("quantize-runs", "quantize-wide", "quantize-wide_groups", "quantize-straddling"),
            *("affine-gathered", "quantize-gathered", "chain-gathered", "quantize-lean"),
        )
        for warps in (2, 4, 8)
        for depth in (1, 2, 4, 8)
    ),
    *(
        (kernel, Tile(warps, depth, repeats))
        for family in ("affine", "quantize")
        for kernel in (f"{family}-columns", f"{family}-gathered_columns")
        for warps in (2, 4, 8)
        for depth in (2, 4, 8)
        for repeats in (8, 16, 32, 64)
    ),
    *(
        (kernel, Tile(warps, depth))
        for kernel in ("affine-strided", "quantize-strided", "chain-strided")
        for warps in (2, 4)
        for depth in (4, 8, 16, 32)
    ),
    *(
        ("dynamic-resident", Tile(warps, depth, parts))
        for warps in (2, 4, 8, 16, 32)
        for depth, parts in [(2, 1), (4, 1), (4, 2), (4, 4), (8, 8), (16, 16)]
        if warps * depth <= 128
    ),
    *(("dynamic-resident_along", Tile(*tile)) for tile in product((2, 4), (4, 8, 16, 32))),
    *(
        (kernel, Tile(warps, depth, parts))
        for kernel, all_warps, depths in [
            ("dynamic-vectors", (8, 16, 32), (1, 2, 4)),
            ("dynamic-along", (2, 4), (2, 4, 8)),
            ("dynamic-columns", (4,), (1, 2, 4)),
        ]
        for warps, depth, parts in product(all_warps, depths, (1, 2, 4))
    ),
    *(("packed-rows", Tile(warps, depth)) for warps in (4, 8) for depth in (1, 2, 4)),
    *(
        (kernel, Tile(warps, 1, height))
        for kernel in ("packed-bands", "packed-columns")
        for warps, height in [(4, 1), (4, 2), (4, 4), (4, 8), (4, 32), (8, 8), (8, 64), (16, 8)]
    ),
]

_UNTUNED = {
    "affine-columns": Tile(4, 4, 16),
    "affine-gathered_columns": Tile(4, 4, 16),
    "quantize-columns": Tile(4, 4, 16),
    "quantize-gathered_columns": Tile(4, 4, 16),
    "dynamic-gathered": Tile(4, 2),
    "dynamic-across": Tile(4, 8),
    "dynamic-settle": Tile(4, 1),
    "packed-rows": Tile(4, 2),
    "packed-bands": Tile(4, 1, 4),
    "packed-columns": Tile(4, 1, 4),
    "packed-general": Tile(4, 1),
}

WINNERS_FILE = Path(__file__).with_name("tiles.json")
winners = {key: Tile(*tile) for key, tile in json.loads(WINNERS_FILE.read_text()).items()}


def kernel_of(variant: Variant) -> str:
    return f"{type(variant).__name__.lower()}-{variant.layout}"


def tuning_key(variant: Variant) -> str:
    """Variants that move the same bytes with about the same arithmetic share a tile."""
    if isinstance(variant, Packed):
        return f"{kernel_of(variant)}-{variant.decoder}"
    if isinstance(variant, Dynamic):
        return f"{kernel_of(variant)}-{variant.widths[0]}-{variant.span}"
    values = [variant.values] if isinstance(variant, Chain) else []
    return "-".join([kernel_of(variant), *map(str, variant.widths), *values])


def _holds_a_block(variant: Variant, tile: Tile) -> bool:
    if not isinstance(variant, Dynamic):
        return True
    parts_fit = variant.layout != "resident" or variant.span >= 8 * tile.repeats
    return parts_fit and 32 * tile.warps * tile.depth * lanes_of(variant) >= variant.span


def candidates_of(variant: Variant) -> list[Tile]:
    listed = [tile for kernel, tile in CANDIDATES if kernel == kernel_of(variant)]
    return [tile for tile in listed if _holds_a_block(variant, tile)]


def tile_of(variant: Variant) -> Tile:
    tile = winners.get(tuning_key(variant)) or _UNTUNED.get(kernel_of(variant), Tile(4, 4))
    while not _holds_a_block(variant, tile):
        tile = tile._replace(warps=2 * tile.warps)
    return tile
