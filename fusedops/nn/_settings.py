"""How a state dict has packed weights: as plain tensors, and settings as JSON in a uint8 tensor.

A layer's one weight has keys such as `weight_data`. A module with other packed parameters, or with
a weight in parts, has the op "parameters" and keys such as `down_proj_data_0`.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusedops._core.checks import BadArgument
from fusedops._core.dtypes import WIDE_FLOATS, name_of
from fusedops._core.symbolic import as_tensor
from fusedops._formats.checking import Stored
from fusedops._formats.spelling import Respelled
from fusedops._formats.weight import PackedWeight, from_named, wrap
from fusedops._ops import dequantize, packed
from fusedops._ops.registry import OPS
from fusedops._parameter.packing import ORDERS, Packing
from fusedops._triton_kernels.facts.formats import ROWS

VERSION = 1
KEY = "_extra_state"
ANY_FORMAT, PARAMETERS = "dequantize_weight", "parameters"
TENSORS = {part.name for row in ROWS.values() for part in row.parts} | {"scale", "zero_point"}

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    name: getattr(module, name)
    for module in (dequantize, packed)
    for name in OPS
    if hasattr(module, name)
}


def as_json(value: Any) -> Tensor:
    text = json.dumps(value, sort_keys=True)
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def _is_simple(packings: Mapping[str, Packing]) -> bool:
    weight = packings.get("weight")
    return weight is not None and weight.is_single and len(packings) == 1


def keys_of(packings: Mapping[str, Packing]) -> dict[str, dict[str, str]]:
    """By parameter: each key in the state dict, and that in the packing."""
    suffix = "_0" * _is_simple(packings)
    return {
        name: {f"{name}_{key}".removesuffix(suffix): key for key in packing.tensors}
        for name, packing in packings.items()
    }


def serialize(packings: Mapping[str, Packing], **extras: Any) -> Tensor:
    parts: dict[str, Any] = {
        name: [{"format": part.format, "options": part.options or []} for part in each.layout.parts]
        for name, each in packings.items()
    }
    if any(packing.layout.is_transposed for packing in packings.values()):
        extras["transposed"] = True
    op, options = (ANY_FORMAT, parts["weight"][0]) if _is_simple(packings) else (PARAMETERS, parts)
    return as_json({"version": VERSION, "op": op, "options": options, **extras})


def parse(stored: Tensor) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The op, its options, and whatever else was stored."""
    try:
        rest = dict(json.loads(bytes(stored.tolist())))
        version, op, options = rest.pop("version"), str(rest.pop("op")), dict(rest.pop("options"))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the stored settings are damaged ({error!r})") from None
    if version != VERSION:
        raise ValueError(f"the stored settings have version {version}; upgrade fusedops")
    return op, options, rest


def dtype_in(extras: dict[str, Any]) -> torch.dtype | None:
    name = str(extras.get("dtype")).strip()
    return next((dtype for dtype in WIDE_FLOATS if name_of(dtype) == name), None)


def function_of(op: str) -> Callable[..., Tensor]:
    if op not in FUNCTIONS:
        raise ValueError(f"op is {op!r}, but must be one of {', '.join(FUNCTIONS)}")
    return FUNCTIONS[op]


def weight_of(op: str, options: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> PackedWeight:
    """The one that a dequantize call reads."""
    if op == ANY_FORMAT:
        stored = from_named(options["format"], options["options"], tensors)
    else:
        blanks = {name: torch.empty_like(each, device="meta") for name, each in tensors.items()}
        if len(shape := function_of(op)(**blanks, **options).shape) != 2:
            raise ValueError(f"{op} gives shape {list(shape)}, but a weight is a matrix")
        row = OPS[op]
        assert row.respell and row.weight
        named = {name: tensors.get(name, options.get(name)) for _, name in row.parameters}
        named |= {name: as_tensor(named[name]) for kind, name in row.parameters if "Tensor" in kind}
        stored, _ = row.weight(*row.respell(named).values())
    return wrap(Stored.of(stored.format, stored.options or (), *Respelled(stored).tensors))


def read(settings: Tensor, take: Callable[[str], Tensor | None]) -> dict[str, Packing]:
    """By parameter. `take` gives the module's tensor with a key, if there is one."""
    op, options, extras = parse(settings)
    dtype = dtype_in(extras) or torch.get_default_dtype()

    def weight(op: str, options: Any, start: str, end: str = "") -> PackedWeight:
        found = {name: take(f"{start}_{name}{end}") for name in TENSORS}
        try:
            return weight_of(op, options, {key: t for key, t in found.items() if t is not None})
        except BadArgument as error:
            raise ValueError(f"{start}: {error}") from None

    try:
        if op != PARAMETERS:
            return {"weight": Packing.of([weight(op, options, "weight")], dtype)}
        return {
            name: Packing.of(
                [weight(ANY_FORMAT, part, name, f"_{at}") for at, part in enumerate(parts)],
                dtype,
                extras.get("transposed") is True,
                **{order: take(f"{name}_{order}") for order in ORDERS},
            )
            for name, parts in options.items()
        }
    except (KeyError, AttributeError) as error:
        raise ValueError(f"the stored settings are damaged ({error!r})") from None
