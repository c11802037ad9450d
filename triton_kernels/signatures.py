"""What each variant means to Triton: its function, argument types and constants."""

from __future__ import annotations

from itertools import product
from typing import Any, NamedTuple

from . import attention, router, truncation
from .decode import forms, kernel, requantizing
from .elementwise import affine, chain, dynamic
from .encode import kernel as encode_kernel
from .facts import dtypes
from .facts.arguments import types_of
from .facts.codes import LINEAR_MEMBERS
from .facts.variants import (
    ARGUMENTS,
    Arrange,
    Attend,
    Chain,
    ChooseExperts,
    Columns,
    Decode,
    Encode,
    Fetch,
    Linear,
    LinearBatch,
    LinearSingle,
    Looping,
    Paired,
    Requantize,
    Resident,
    Route,
    Runs,
    Settle,
    Total,
    Truncate,
    Variant,
)
from .linear import batch, fetching, routing, single, workspace
from .linear import kernel as product_kernel
from .linear.layout import layout_of
from .tiles import Tile

_SMALL_FLOATS = ("float16", "bfloat16", *dtypes.FLOAT8)
_PRODUCT_TYPES = {"index": "u32", "offset": "i64"}
_PRODUCTS = {
    Linear: product_kernel.linear,
    LinearBatch: batch.linear_batch,
    LinearSingle: single.linear_single,
}
_ALIGNED = {Attend: ["workspace"], ChooseExperts: ["tokens", "weight"], Fetch: ["target", "source"]}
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


# A function, its constants, and the choices for the types in facts/arguments.py.
Parts = tuple[Any, dict[str, Any], dict[str, str]]


def _affine(variant: Runs | Columns, tile: Tile) -> Parts:
    is_usual = variant.scale != "common"
    in_float64 = "float64" in (variant.x, variant.out)
    constants = {
        "X": None if variant.quantizes else variant.x,
        "RESULT": variant.out,
        "SCALES": (variant.scale,) if is_usual else dtypes.COMMON_SCALES,
        "ZEROS": dtypes.COMMON_ZEROS if variant.zero == "common" else (variant.zero,),
        "GATHERS": not variant.aligned,
        # Scales are kept in the cache, unless they may be so many that they would crowd out x.
        "EVICTION": "" if variant.quantizes and is_usual else "evict_last",
        "PARTS": tile.depth if variant.quantizes and 1 < variant.lanes < 16 and not is_usual else 1,
    }
    choices = {"compute": "fp64" if in_float64 else "fp32"}
    if isinstance(variant, Runs):
        return affine.affine_runs, constants | {"STRADDLES": variant.straddles}, choices
    shape = {"VECTORS": 32 * tile.warps * tile.depth // tile.repeats, "ROWS": tile.repeats}
    return affine.affine_columns, constants | shape, choices


def _paired(variant: Paired, tile: Tile) -> Parts:
    constants = {"X": variant.x, "SCALE_DTYPE": variant.scale}
    return affine.affine_paired, constants, {}


def _chain(variant: Chain, tile: Tile) -> Parts:
    registers = _REGISTERS[variant.values]
    # Narrowing an integer is not listed: it changes nothing in the bits that are kept.
    operations = [pair for pair in product(registers, registers) if pair != ("int64", "int32")]
    operations += [(small, "int32") for small in ("int8", "uint8", "int16", "uint16")]
    if "float32" in registers:
        operations += [(small, "float32") for small in _SMALL_FLOATS]
        operations += [("float32", small) for small in _SMALL_FLOATS]
    sources, targets = zip(*operations, strict=True)
    constants = {"SOURCES": sources, "TARGETS": targets, "GATHERS": not variant.aligned}
    return chain.chain, constants, {"word": f"u{variant.values[-2:]}"}


def _dynamic(variant: Resident | Looping, tile: Tile) -> Parts:
    places = variant.span // variant.lanes
    constants: dict[str, Any] = {"PLACES": places, "PARTS": tile.repeats}
    choices = {"index": "u32"}
    if isinstance(variant, Looping) and variant.scale_per_lane:
        return dynamic.columns, constants | {"PLACES": variant.span}, choices
    # All of a thread's vectors lie in one block if they can, so that it works out one scale.
    in_parts = isinstance(variant, Resident) and variant.lanes > 1
    constants["RUN"] = max(1, places // (tile.repeats if in_parts else tile.depth))
    if isinstance(variant, Resident):
        return dynamic.resident, constants, choices
    constants |= {"GATHERS": not variant.aligned} | ({"RUN": 1} if variant.across_blocks else {})
    return dynamic.looping, constants, choices


def _decode(variant: Decode, tile: Tile) -> Parts:
    results = dtypes.FLOATS if variant.result == "common" else (variant.result,)
    constants = forms.constants_of(variant) | {"RESULTS": results, "HEIGHT": tile.repeats}
    return (
        kernel.dequantize,
        constants,
        {"index": "u32", "offset": "u32" if variant.aligned else "i64"},
    )


def _requantize(variant: Requantize, tile: Tile) -> Parts:
    fields = {name: value for name, value in variant._asdict().items() if name != "parts"}
    constants = forms.constants_of(Decode(**fields, looks_up=True)) | {"PARTS": variant.parts}
    return requantizing.requantize, constants, {"index": "u32", "offset": "u32"}


def _linear(variant: Linear | LinearBatch | LinearSingle, tile: Tile) -> Parts:
    constants = forms.terms_of(variant) | {
        "FORM": layout_of(variant, tile.warps, tile.depth, tile.repeats)
    }
    return _PRODUCTS[type(variant)], constants, _PRODUCT_TYPES


def _encode(variant: Encode, tile: Tile) -> Parts:
    return encode_kernel.pack, encode_kernel.constants_of(variant) | {"DEPTH": tile.depth}, {}


def _attend(variant: Attend, tile: Tile) -> Parts:
    constants = {"X": variant.dtype, "WIDTH": variant.width, "BLOCK": tile.repeats}
    shape = {"STAGES": tile.depth, "VECTORS": 32 * tile.warps}
    return attention.attend, constants | shape, {}


_PARTS: dict[type, Any] = {
    Runs: _affine,
    Columns: _affine,
    Paired: _paired,
    Chain: _chain,
    Resident: _dynamic,
    Looping: _dynamic,
    Settle: lambda variant, tile: (dynamic.settle, {}, {}),
    Decode: _decode,
    Requantize: _requantize,
    Fetch: lambda variant, tile: (fetching.fetch, {}, {}),
    **dict.fromkeys(_PRODUCTS, _linear),
    Arrange: lambda variant, tile: (workspace.arrange, {}, _PRODUCT_TYPES),
    Total: lambda variant, tile: (workspace.total, {"X": variant.dtype}, _PRODUCT_TYPES),
    Encode: _encode,
    Attend: _attend,
    ChooseExperts: lambda variant, tile: (router.choose_experts, {"X": variant.dtype}, {}),
    Truncate: lambda variant, tile: (truncation.truncate, {}, {}),
    Route: lambda variant, tile: (routing.route, {}, {}),
}


def signature_of(variant: Variant, tile: Tile, architecture: int) -> Signature:
    function, constants, choices = _PARTS[type(variant)](variant, tile)
    fields, arguments = variant._asdict(), ARGUMENTS[type(variant)]
    lanes = fields.get("lanes", 1)
    # The tensors that are read or written in vectors. Kernels move them as unsigned integers.
    vectors: dict[str, str] = {
        name: fields[name] for name in ("x", "out") if name in fields and name in arguments._fields
    }
    if isinstance(variant, Paired):
        vectors |= {"out": variant.x, "scale": variant.scale}
    elif isinstance(variant, Resident | Looping | Encode):
        vectors["out"] = "uint8"
    widths = {name: dtypes.WIDTHS[dtype] for name, dtype in vectors.items()}
    alignments = {name: min(16, lanes * width) for name, width in widths.items()}
    if not fields.get("aligned", True) and "x" in widths:
        alignments["x"] = widths["x"]

    choices = {
        "index": "i32",
        **{name: f"u{8 * width}" for name, width in widths.items()},
        **choices,
    }
    alignments |= dict.fromkeys(_ALIGNED.get(type(variant), ()), 16)
    repeats = {
        "dims": fields.get("rank", 3),
        "program": fields.get("slots", 0),
        "members": LINEAR_MEMBERS,
    }
    types = types_of(arguments, repeats, **choices)._asdict()
    shape = {"LANES": lanes, "VECTORS": 32 * tile.warps * tile.depth, "ARCH": architecture}
    return Signature(function, types, shape | constants, alignments)
