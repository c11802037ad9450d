"""What each variant means to Triton: its function, argument types and constants."""

from __future__ import annotations

from itertools import product
from typing import Any, NamedTuple

import triton.language as tl

from . import affine, chain
from .packed.signature import parts_of_signature
from .tiles import Tile
from .variants import Affine, Chain, Packed, Variant, lanes_of

# csrc/cuda/affine.cpp has the same two lists.
_COMMON_SCALES = ("float32", "float16", "bfloat16", "float64", "float8_e8m0fnu")
_COMMON_ZEROS = ("int8", "uint8", "int32", "int64", "float32", "float16", "bfloat16")

_SMALL_FLOATS = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_REGISTERS = {
    "int32": ("int32",),
    "int64": ("int32", "int64"),
    "any32": ("int32", "float32"),
    "any64": ("int32", "int64", "float32", "float64"),
}


class Signature(NamedTuple):
    function: Any
    types: dict[str, Any]  # the run-time arguments, in order
    constants: dict[str, Any]
    vector_pointers: dict[str, int]  # the alignment in bytes that the host guarantees


def _affine(variant: Affine, tile: Tile) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    compute = "fp64" if "float64" in (variant.x, variant.out) else "fp32"
    constants: dict[str, Any] = {"X": variant.x, "RESULT": variant.out}
    if variant.layout == "paired":
        constants |= {"SCALE_DTYPE": variant.scale, "COMPUTE": tl.dtype(compute)}
        return affine.affine_paired, {"scale": f"*u{8 * variant.widths[2]}"}, constants

    parameter = ("*u8", "i32", compute)
    types: dict[str, Any] = {"scale": parameter, "zero": parameter}
    constants["SCALES"] = _COMMON_SCALES if variant.scale == "common" else (variant.scale,)
    constants["ZEROS"] = _COMMON_ZEROS if variant.zero == "common" else (variant.zero,)
    if variant.layout == "columns":
        types |= dict.fromkeys(("period", "repeats", "out_step", "x_step"), "i32")
        constants |= {"VECTORS": 32 * tile.warps * tile.depth // tile.repeats, "ROWS": tile.repeats}
        return affine.affine_columns, types, constants
    return affine.affine_runs, types, constants | {"STRADDLES": variant.layout == "straddling"}


def _chain(variant: Chain) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    registers = _REGISTERS[variant.values]
    # Narrowing an integer is not listed: it changes nothing in the bits that are kept.
    operations = [pair for pair in product(registers, registers) if pair != ("int64", "int32")]
    operations += [(small, "int32") for small in ("int8", "uint8", "int16", "uint16")]
    if "float32" in registers:
        operations += [(small, "float32") for small in _SMALL_FLOATS]
        operations += [("float32", small) for small in _SMALL_FLOATS]
    instruction = ("i32", f"u{variant.values[-2:]}")
    types = {"length": "i32", "program": (instruction,) * variant.slots}
    sources, targets = zip(*operations, strict=True)
    return chain.chain, types, {"SOURCES": sources, "TARGETS": targets}


def signature_of(variant: Variant, tile: Tile, architecture: int) -> Signature:
    shape = {"LANES": 1, "VECTORS": 32 * tile.warps * tile.depth, "ARCH": architecture}
    if isinstance(variant, Packed):
        function, types, constants = parts_of_signature(variant, tile)
        return Signature(function, types, shape | constants, {})
    function, types, constants = (
        _affine(variant, tile) if isinstance(variant, Affine) else _chain(variant)
    )
    shape["LANES"] = lanes = lanes_of(variant)
    geometry = {
        "out": f"*u{8 * variant.widths[1]}",
        "x": f"*u{8 * variant.widths[0]}",
        "dims": (("i32",) * 10,) * variant.rank,
        "begin": "i32",
        "end": "i32",
    }
    alignments = {
        name: lanes * width
        for name, width in zip(("x", "out", "scale"), variant.widths, strict=False)
    }
    return Signature(function, geometry | types, shape | constants, alignments)
