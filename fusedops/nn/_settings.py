"""What a QuantizedLinear needs besides its tensors. It is stored as JSON in a uint8 tensor."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor

VERSION = 1


def encode(op: str, options: dict[str, Any]) -> Tensor:
    text = json.dumps({"version": VERSION, "op": op, "options": options}, sort_keys=True)
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def decode(stored: Tensor) -> tuple[str, dict[str, Any]]:
    try:
        settings = json.loads(bytes(stored.tolist()))
        version, op, options = settings["version"], settings["op"], dict(settings["options"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the stored settings are damaged ({error!r})") from None
    if version != VERSION:
        raise ValueError(f"the stored settings have version {version}; upgrade fusedops")
    return op, options
