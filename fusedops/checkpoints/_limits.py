"""Counts in a config that no model has. transformers would build that many modules."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ._contents import CheckpointError

MOST_LAYERS = 2**10
MOST_EXPERTS = 2**12
_MOST = {
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), MOST_LAYERS),
    **dict.fromkeys(
        ("num_decoder_layers", "encoder_layers", "decoder_layers", "depth"), MOST_LAYERS
    ),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), MOST_EXPERTS),
}


def check_counts(file: Path, config: dict[str, Any]) -> None:
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config"):
            check_counts(file, value)
        elif key in _MOST and isinstance(value, int) and value > _MOST[key]:
            raise CheckpointError(f"{file}: {key}: it is {value}, but the limit is {_MOST[key]}")
