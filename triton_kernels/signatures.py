"""What each variant means to Triton: its function, argument types and constants."""

from __future__ import annotations

from itertools import product
from typing import Any, NamedTuple

import triton.language as tl

from . import affine, chain, dynamic
from .packed.signature import parts_of_signature
from .tiles import Tile
from .variants import Affine, Chain, Dynamic, Packed, Quantize, Variant, gathers, lanes_of

# csrc/cuda/affine.cpp has the same two lists.
_COMMON_SCALES = ("float32", "float16", "bfloat16", "float64", "float8_e8m0fnu")
_COMMON_ZEROS = ("int8", "uint8", "int32", "int64", "float32", "float16", "bfloat16")

_TARGET = ("i32", "i32", "fp32", "fp32")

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
    return _with_parameters(variant, tile, compute, {}, constants | {"target": None, "PARTS": 1})


def _quantize(variant: Quantize, tile: Tile) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    constants: dict[str, Any] = {"X": None, "RESULT": None}
    constants["PARTS"] = 1 if variant.layout.startswith(("strided", "wide", "lean")) else tile.depth
    return _with_parameters(variant, tile, "fp32", {"target": _TARGET}, constants)


def _with_parameters(
    variant: Affine | Quantize,
    tile: Tile,
    compute: str,
    types: dict[str, Any],
    constants: dict[str, Any],
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    types = dict.fromkeys(("scale", "zero"), ("*u8", "i32", compute)) | types
    constants["SCALES"] = _COMMON_SCALES if variant.scale == "common" else (variant.scale,)
    constants["ZEROS"] = _COMMON_ZEROS if variant.zero == "common" else (variant.zero,)
    # Scales are kept in the cache, unless they may be so many that they would crowd out x.
    constants["EVICTION"] = "" if variant.layout in ("wide_groups", "lean") else "evict_last"
    if variant.layout.endswith("columns"):
        types |= dict.fromkeys(("period", "repeats", "out_step", "x_step"), "i32")
        constants |= {"VECTORS": 32 * tile.warps * tile.depth // tile.repeats, "ROWS": tile.repeats}
        return affine.affine_columns, types, constants
    constants["STRADDLES"] = variant.layout == "straddling"
    # Inverting a scale for each vector is what limits these two.
    constants["SHORTCUT"] = "target" in types and variant.layout in ("straddling", "gathered")
    return affine.affine_runs, types, constants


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


def _dynamic(variant: Dynamic, tile: Tile, shape: dict[str, Any]) -> Signature:
    if variant.layout == "settle":
        types = _geometry("*fp32", "*fp32", variant.rank) | {"highest": "fp32"}
        return Signature(dynamic.settle, types, shape, {})
    types = {
        "out": "*u8",
        "x": f"*u{variant.x_bits}",
        "scales_out": "*fp32",
        "dims": (("u32",) * 10,) * variant.rank,
        "blocks": "u32",
        "places": "u32",
        "target": _TARGET,
    }
    lanes = shape["LANES"]
    alignments = _alignments(variant)
    constants = shape | {"PLACES": variant.span // lanes, "PARTS": tile.repeats}
    # All of a thread's vectors lie in one block if they can, so that it works out one scale.
    apart = tile.repeats if variant.layout == "resident" else tile.depth
    run = 1 if variant.layout == "across" else max(1, variant.span // lanes // apart)
    if variant.layout.startswith("resident"):
        return Signature(dynamic.resident, types, constants | {"RUN": run}, alignments)
    types |= {"share": "u32", "finishes": "i32"}
    if variant.layout == "columns":
        return Signature(dynamic.columns, types, constants | {"PLACES": variant.span}, alignments)
    constants |= {"RUN": run, "GATHERS": gathers(variant)}
    return Signature(dynamic.looping, types, constants, alignments)


def _alignments(variant: Affine | Quantize | Dynamic | Chain) -> dict[str, int]:
    return {
        name: width if name == "x" and gathers(variant) else min(16, lanes_of(variant) * width)
        for name, width in zip(("x", "out", "scale"), variant.widths, strict=False)
    }


def _geometry(out: str, x: str, rank: int) -> dict[str, Any]:
    return {"out": out, "x": x, "dims": (("i32",) * 10,) * rank, "begin": "i32", "end": "i32"}


def signature_of(variant: Variant, tile: Tile, architecture: int) -> Signature:
    shape = {"LANES": 1, "VECTORS": 32 * tile.warps * tile.depth, "ARCH": architecture}
    if isinstance(variant, Packed):
        function, types, constants = parts_of_signature(variant, tile)
        return Signature(function, types, shape | constants, {})
    shape["LANES"] = lanes_of(variant)
    if isinstance(variant, Dynamic):
        return _dynamic(variant, tile, shape)
    if isinstance(variant, Chain):
        function, types, constants = _chain(variant)
    elif isinstance(variant, Quantize):
        function, types, constants = _quantize(variant, tile)
    else:
        function, types, constants = _affine(variant, tile)
    geometry = _geometry(f"*u{8 * variant.widths[1]}", f"*u{8 * variant.widths[0]}", variant.rank)
    if variant.layout != "paired":
        constants["GATHERS"] = gathers(variant)
    return Signature(function, geometry | types, shape | constants, _alignments(variant))
