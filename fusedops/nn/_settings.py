"""What a layer needs besides its tensors. It is stored as JSON in a uint8 tensor."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusedops._core.symbolic import as_tensor
from fusedops._formats.checking import Stored
from fusedops._formats.spelling import Respelled
from fusedops._formats.weight import PackedWeight, from_named, wrap
from fusedops._ops import dequantize, packed
from fusedops._ops.registry import OPS

VERSION = 1
KEY = "_extra_state"
BUFFER = "weight_"  # a bare "code" would clash with the attribute of an exported module
ANY_FORMAT = "dequantize_weight"  # the op of a layer that was made from a PackedWeight

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    name: getattr(module, name)
    for module in (dequantize, packed)
    for name in OPS
    if hasattr(module, name)
}


def as_json(value: Any) -> Tensor:
    text = json.dumps(value, sort_keys=True)
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def encode(op: str, options: dict[str, Any], **extras: Any) -> Tensor:
    return as_json({"version": VERSION, "op": op, "options": options, **extras})


def decode(stored: Tensor) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The op, its options, and whatever else was stored."""
    try:
        rest = dict(json.loads(bytes(stored.tolist())))
        version, op, options = rest.pop("version"), str(rest.pop("op")), dict(rest.pop("options"))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the stored settings are damaged ({error!r})") from None
    if version != VERSION:
        raise ValueError(f"the stored settings have version {version}; upgrade fusedops")
    return op, options, rest


def function_of(op: str) -> Callable[..., Tensor]:
    if op not in FUNCTIONS:
        raise ValueError(f"op is {op!r}, but must be one of {', '.join(FUNCTIONS)}")
    return FUNCTIONS[op]


def stored_of(op: str, options: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Stored:
    """The weight that a dequantize call reads."""
    if op == ANY_FORMAT:
        return from_named(options["format"], options["options"], tensors)
    row = OPS[op]
    assert row.respell and row.weight
    named = {name: tensors.get(name, options.get(name)) for _, name in row.parameters}
    named |= {name: as_tensor(named[name]) for kind, name in row.parameters if "Tensor" in kind}
    stored, _ = row.weight(*row.respell(named).values())
    return Stored.of(stored.format, stored.options or (), *Respelled(stored).tensors)


def checked_weight(
    op: str, options: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> PackedWeight:
    if op != ANY_FORMAT:
        blanks = {name: torch.empty_like(own, device="meta") for name, own in tensors.items()}
        shape = function_of(op)(**blanks, **options).shape
        if len(shape) != 2:
            raise ValueError(f"{op} gives shape {list(shape)}, but a weight is a matrix")
    stored = stored_of(op, options, tensors)
    return wrap(Stored.of(stored.format, stored.options or (), *Respelled(stored).tensors))
