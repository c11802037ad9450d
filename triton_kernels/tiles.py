"""Tile configurations: the flat list of candidates, and the winners of benchmarks/tune.py."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from .variants import Chain, Packed, Variant


class Tile(NamedTuple):
    warps: int
    depth: int  # vectors that a thread has in flight
    repeats: int = 1  # affine: the most rows that share one load of scales; packed: patch height


CANDIDATES: list[tuple[str, Tile]] = [
    *(
        (kernel, Tile(warps, depth))
        for kernel in ("affine-runs", "affine-straddling", "affine-paired", "chain-vector")
        for warps in (4, 8)
        for depth in (1, 2, 4, 8)
    ),
    *(
        ("affine-columns", Tile(warps, depth, repeats))
        for warps in (4, 8)
        for depth in (2, 4, 8)
        for repeats in (8, 16, 32, 64)
    ),
    *(
        (kernel, Tile(warps, depth))
        for kernel in ("affine-strided", "chain-strided")
        for warps in (2, 4)
        for depth in (4, 8, 16, 32)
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
    values = [variant.values] if isinstance(variant, Chain) else []
    return "-".join([kernel_of(variant), *map(str, variant.widths), *values])


def tile_of(variant: Variant) -> Tile:
    return winners.get(tuning_key(variant)) or _UNTUNED.get(kernel_of(variant), Tile(4, 4))
