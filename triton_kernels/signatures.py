"""What a variant means to Triton: its function, argument types and constants."""

from __future__ import annotations

from typing import Any, NamedTuple

from .facts.arguments import types_of
from .facts.dtypes import WIDTHS
from .facts.kernels.row import KERNELS, Tile, Variant, chosen_for, device_code


class Signature(NamedTuple):
    function: Any
    types: dict[str, Any]  # the run-time arguments, in order
    constants: dict[str, Any]
    vector_pointers: dict[str, int]  # the alignment in bytes that the host guarantees
    elements: int = 0  # that a program takes


def signature_of(variant: Variant, tile: Tile, architecture: int) -> Signature:
    row, lanes = KERNELS[type(variant)], getattr(variant, "lanes", 1)
    function = device_code(chosen_for(variant, row.function))
    widths = {name: WIDTHS[dtype] for name, dtype in row.vectors(variant).items()}
    alignments = {name: min(16, lanes * width) for name, width in widths.items()}
    if not getattr(variant, "aligned", True) and "x" in widths:
        alignments["x"] = widths["x"]
    alignments |= dict.fromkeys(row.aligned, 16)

    # Kernels move vectors as unsigned integers.
    choices = {"index": "i32"} | {name: f"u{8 * width}" for name, width in widths.items()}
    types = types_of(row.arguments(), variant, **choices | row.types(variant))._asdict()
    shape = {"LANES": lanes, "VECTORS": 32 * tile.warps * tile.depth, "ARCH": architecture}
    constants = {name: value for name, value in shape.items() if name in function.arg_names}
    constants |= row.constants(variant, tile)
    return Signature(function, types, constants, alignments, constants.get("VECTORS", 0) * lanes)
