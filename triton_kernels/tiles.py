"""The tile of each variant: the winner of benchmarks/tune.py, or else what its row says."""

from __future__ import annotations

import json
from pathlib import Path

from .facts.dtypes import WIDTHS
from .facts.kernels.row import KERNELS, Tile, Variant, chosen_for
from .facts.variants import name_of

WINNERS_FILE = Path(__file__).with_name("tiles.json")
winners = {key: Tile(*tile) for key, tile in json.loads(WINNERS_FILE.read_text()).items()}
# A core of these has 228 KB of shared memory. Most others have 100; the A100 shares their binaries.
_LARGE_CORES = range(90, 120)


def tuning_key(variant: Variant) -> str:
    """Variants that move the same bytes with about the same arithmetic share a tile."""
    fields = variant._asdict()
    fields |= {name: 8 * WIDTHS[fields[name]] for name in ("x", "out") if name in fields}
    ignored = ["rank", "capacity", "zero", "result", "looks_up"] + ["scale"] * (
        not fields.get("quantizes")
    )
    fields |= {
        name: default for name, default in variant._field_defaults.items() if name in ignored
    }
    return name_of(type(variant)(**fields))


def tile_of(variant: Variant, architecture: int = 90) -> Tile:
    row = KERNELS[type(variant)]
    tile = winners.get(tuning_key(variant)) or chosen_for(variant, row.tile)
    return tile if architecture in _LARGE_CORES else row.on_small_cores(variant, tile)
