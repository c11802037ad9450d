"""Tile configurations: the flat list of candidates, and the winners of benchmarks/tune.py."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from .variants import Chain, Variant


class Tile(NamedTuple):
    warps: int
    depth: int  # vectors that a thread has in flight
    repeats: int = 1  # the most rows that share one load of scales; columns only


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
]

WINNERS_FILE = Path(__file__).with_name("tiles.json")
winners = {key: Tile(*tile) for key, tile in json.loads(WINNERS_FILE.read_text()).items()}


def kernel_of(variant: Variant) -> str:
    return f"{type(variant).__name__.lower()}-{variant.layout}"


def tuning_key(variant: Variant) -> str:
    """Variants that move the same bytes with about the same arithmetic share a tile."""
    values = [variant.values] if isinstance(variant, Chain) else []
    return "-".join([kernel_of(variant), *map(str, variant.widths), *values])


def tile_of(variant: Variant) -> Tile:
    untuned = Tile(4, 4, 16 if variant.layout == "columns" else 1)
    return winners.get(tuning_key(variant), untuned)
