"""The kernels of the elementwise ops: scaling, quantizing and chains."""

from __future__ import annotations

import functools
from itertools import product, starmap
from typing import Any, NamedTuple

from ..arguments import Divisor, Parameter, Space, Target
from ..dtypes import BYTES, COMMON_SCALES, COMMON_ZEROS, FLOAT8, FLOATS, WIDTHS
from .row import HALVES, Kernel, Tile, register


def _lanes(*dtypes: str) -> int:
    return 16 // max(WIDTHS[dtype] for dtype in dtypes)


def _x_and_out(variant: Runs | Columns | Chain) -> dict[str, str]:
    return {"x": variant.x, "out": variant.out}


def _plain_tiles(variant: Any) -> list[Tile]:
    return [*starmap(Tile, product((2, 4, 8), (1, 2, 4, 8, 16, 32)))]


class Runs(NamedTuple):
    """Scales or quantizes, with one scale per run of neighbours."""

    x: str  # to quantize, only the width counts: uint16 stands for float16 and bfloat16
    out: str
    lanes: int  # the elements that a thread handles as one vector. One lane takes any strides
    quantizes: bool = False
    aligned: bool = True  # x is read in vectors, and not one element at a time
    straddles: bool = False  # a run may end inside a vector
    scale: str = "common"  # one dtype, or any of COMMON_SCALES
    zero: str = "common"
    rank: int = 3


class RunsArguments(NamedTuple):
    out: Any = "*{out}"
    x: Any = "*{x}"
    space: Any = Space()
    scale: Any = Parameter()
    zero: Any = Parameter()
    target: Any = Target()


class Columns(NamedTuple):
    """The same, with a scale per element that recurs over rows."""

    x: str
    out: str
    lanes: int
    quantizes: bool = False
    aligned: bool = True
    scale: str = "common"
    zero: str = "common"
    rank: int = 3


class ColumnsArguments(NamedTuple):
    out: Any = "*{out}"
    x: Any = "*{x}"
    space: Any = Space()
    scale: Any = Parameter()
    zero: Any = Parameter()
    target: Any = Target()
    period: Any = "i32"
    repeats: Any = "i32"
    out_step: Any = "i32"
    x_step: Any = "i32"


def _affine(x: str, out: str, **fields: Any) -> list[Any]:
    lanes = _lanes(x, out)
    variants: list[Any] = [
        Runs(x, out, lanes, **fields),
        Runs(x, out, lanes, straddles=True, **fields),
        Runs(x, out, 1, rank=4, **fields),
        Columns(x, out, lanes, **fields),
    ]
    # Between 8 and 16 bits the arithmetic limits a kernel, so there are more of them.
    if x in BYTES or (fields and (x, out) == ("uint16", "uint8")):
        variants += [
            Runs(x, out, lanes, aligned=False, **fields),
            Columns(x, out, lanes, aligned=False, **fields),
            Runs(x, out, lanes, scale="float32", zero="int8", rank=1, **fields),
        ]
    return variants


def _affine_constants(variant: Runs | Columns, tile: Tile) -> dict[str, Any]:
    is_usual = variant.scale != "common"
    constants = {
        "X": None if variant.quantizes else variant.x,
        "RESULT": variant.out,
        "SCALES": (variant.scale,) if is_usual else COMMON_SCALES,
        "ZEROS": COMMON_ZEROS if variant.zero == "common" else (variant.zero,),
        "GATHERS": not variant.aligned,
        # Scales are kept in the cache, unless they may be so many that they would crowd out x.
        "EVICTION": "" if variant.quantizes and is_usual else "evict_last",
        "PARTS": tile.depth if variant.quantizes and 1 < variant.lanes < 16 and not is_usual else 1,
    }
    if isinstance(variant, Runs):
        return constants | {"STRADDLES": variant.straddles}
    # `repeats` is the most rows that share one load of scales.
    return constants | {
        "VECTORS": 32 * tile.warps * tile.depth // tile.repeats,
        "ROWS": tile.repeats,
    }


def _affine_types(variant: Runs | Columns) -> dict[str, str]:
    return {"compute": "fp64" if "float64" in (variant.x, variant.out) else "fp32"}


_AFFINE = [
    *(each for x, out in product(BYTES + FLOATS, FLOATS) for each in _affine(x, out)),
    *(
        each
        for x, out in product(("uint16", "uint32"), ("uint8", "uint16"))
        for each in _affine(x, out, quantizes=True)
    ),
    # From 16 bits to 8, inverting a scale of any dtype for every 8 elements would take too long.
    Runs("uint16", "uint8", 16, quantizes=True),
]
register(
    Kernel(
        Runs,
        RunsArguments,
        "elementwise.affine.affine_runs",
        shipped=[each for each in _AFFINE if type(each) is Runs],
        constants=_affine_constants,
        types=_affine_types,
        vectors=_x_and_out,
        candidates=_plain_tiles,
    )
)
register(
    Kernel(
        Columns,
        ColumnsArguments,
        "elementwise.affine.affine_columns",
        shipped=[each for each in _AFFINE if type(each) is Columns],
        tile=Tile(4, 4, 16),
        constants=_affine_constants,
        types=_affine_types,
        vectors=_x_and_out,
        candidates=lambda _: [*starmap(Tile, product((2, 4, 8), (2, 4, 8), (8, 16, 32, 64)))],
    )
)


class Paired(NamedTuple):
    """A product with a scale tensor as large as x."""

    x: str
    scale: str
    lanes: int
    rank: int = 3


class PairedArguments(NamedTuple):
    out: Any = "*{out}"
    x: Any = "*{x}"
    space: Any = Space()
    scale: Any = "*{scale}"


register(
    Kernel(
        Paired,
        PairedArguments,
        "elementwise.affine.affine_paired",
        shipped=[Paired(x, scale, _lanes(x, scale)) for x in FLOATS for scale in (x, "float32")],
        constants=lambda variant, tile: {"X": variant.x, "SCALE_DTYPE": variant.scale},
        vectors=lambda variant: {"x": variant.x, "out": variant.x, "scale": variant.scale},
        candidates=_plain_tiles,
    )
)


class Chain(NamedTuple):
    x: str  # only the widths count
    out: str
    lanes: int
    values: str  # what the program needs: int32, int64, any32 or any64
    aligned: bool = True
    capacity: int = 16  # of the program, in operations
    rank: int = 3


class Operation(NamedTuple):
    """The header's bytes are the source dtype, the target dtype, a shift and the divisor's sign."""

    header: Any = "i32"
    operand: Any = "{word}"


class ChainArguments(NamedTuple):
    out: Any = "*{out}"
    x: Any = "*{x}"
    space: Any = Space()
    length: Any = "i32"
    program: Any = [Operation(), "capacity"]


_REGISTERS = {
    "int32": ("int32",),
    "int64": ("int32", "int64"),
    "any32": ("int32", "float32"),
    "any64": ("int32", "int64", "float32", "float64"),
}
_CHAINS = [
    *((8, out, "any32") for out in (8, 16, 32)),
    *product((16, 32), (8, 16, 32), ("int32", "any32")),
    *((x, out, "int64") for x, out in [(8, 8), (8, 64), (64, 32), (64, 64)]),
]


def _chain(x_bits: int, out_bits: int, values: str) -> list[Any]:
    x, out = f"uint{x_bits}", f"uint{out_bits}"
    variants: list[Any] = [
        Chain(x, out, _lanes(x, out), values),
        Chain(x, out, 1, values, rank=4),
    ]
    if x_bits == 8 and values == "any32":
        variants.append(Chain(x, out, min(_lanes(x, out), 8), values, aligned=False))
    return variants


def _chain_constants(variant: Chain, tile: Tile) -> dict[str, Any]:
    registers = _REGISTERS[variant.values]
    # Narrowing an integer is not listed: it changes nothing in the bits that are kept.
    operations = [pair for pair in product(registers, registers) if pair != ("int64", "int32")]
    operations += [(small, "int32") for small in ("int8", "uint8", "int16", "uint16")]
    if "float32" in registers:
        operations += [(small, "float32") for small in HALVES + FLOAT8]
        operations += [("float32", small) for small in HALVES + FLOAT8]
    sources, targets = zip(*operations, strict=True)
    return {"SOURCES": sources, "TARGETS": targets, "GATHERS": not variant.aligned}


register(
    Kernel(
        Chain,
        ChainArguments,
        "elementwise.chain.chain",
        shipped=[each for chain in _CHAINS for each in _chain(*chain)],
        constants=_chain_constants,
        types=lambda variant: {"word": f"u{variant.values[-2:]}"},
        vectors=_x_and_out,
        candidates=_plain_tiles,
    )
)


class Resident(NamedTuple):
    """quantize_dynamic, on blocks that wait in registers for their scale."""

    x: str
    lanes: int
    span: int  # the elements of one block that a program holds at a time
    rank: int = 4


class Looping(NamedTuple):
    """The same on blocks of any size, which it reads twice."""

    x: str
    lanes: int
    span: int
    aligned: bool = True
    across_blocks: bool = False  # neighbouring threads take neighbouring blocks
    scale_per_lane: bool = False  # the blocks run down the columns
    rank: int = 4


class BlockAxis(NamedTuple):
    """A dimension of quantize_dynamic, in vectors."""

    blocks: Any = Divisor()
    block: Any = Divisor()
    last: Any = "u32"
    out: Any = "u32"
    x: Any = "u32"
    scale: Any = "u32"


class DynamicArguments(NamedTuple):
    out: Any = "*u8"
    x: Any = "*{x}"
    scales_out: Any = "*fp32"
    dims: Any = [BlockAxis(), "rank"]
    blocks: Any = "u32"
    places: Any = "u32"
    target: Any = Target()
    share: Any = "u32"
    finishes: Any = "i32"


def _dynamic_constants(variant: Resident | Looping, tile: Tile) -> dict[str, Any]:
    """`repeats` is the parts of a block that are handled one after another."""
    places = variant.span // variant.lanes
    constants: dict[str, Any] = {"PLACES": places, "PARTS": tile.repeats}
    if isinstance(variant, Looping) and variant.scale_per_lane:
        return constants | {"PLACES": variant.span}
    # All of a thread's vectors lie in one block if they can, so that it works out one scale.
    in_parts = isinstance(variant, Resident) and variant.lanes > 1
    constants["RUN"] = max(1, places // (tile.repeats if in_parts else tile.depth))
    if isinstance(variant, Resident):
        return constants
    return (
        constants | {"GATHERS": not variant.aligned} | ({"RUN": 1} if variant.across_blocks else {})
    )


def _that_hold(tiles: list[Tile], variant: Resident | Looping) -> list[Tile]:
    def suits(tile: Tile) -> bool:
        parts_fit = (
            type(variant) is Looping or variant.span >= 8 * tile.repeats or tile.repeats == 1
        )
        return parts_fit and 32 * tile.warps * tile.depth * variant.lanes >= variant.span

    return [*filter(suits, tiles)]


_RESIDENT_TILES = [
    Tile(warps, depth, parts)
    for warps in (2, 4, 8, 16, 32)
    for depth, parts in [(2, 1), (4, 1), (8, 1), (16, 1), (4, 2), (4, 4), (8, 8), (16, 16)]
    if warps * depth <= 128
]
_LOOPING_TILES = [*starmap(Tile, product((2, 4, 8, 16, 32), (1, 2, 4, 8), (1, 2, 4)))]
_DYNAMIC: dict[str, Any] = {
    "tile": lambda variant: Tile(max(4, variant.span // (128 * variant.lanes)), 4),
    "constants": _dynamic_constants,
    "types": lambda variant: {"index": "u32"},
    "vectors": lambda variant: {"x": variant.x, "out": "uint8"},
}
register(
    Kernel(
        Resident,
        DynamicArguments,
        "elementwise.dynamic.resident",
        shipped=[
            Resident(x, lanes, span << doublings)
            for x in ("uint16", "uint32")
            for lanes, span, count in [(8, 8, 13), (1, 2, 11)]
            for doublings in range(count)
        ],
        candidates=functools.partial(_that_hold, _RESIDENT_TILES),
        **_DYNAMIC,
    )
)


def _looping(x: str) -> list[Looping]:
    return [
        Looping(x, 8, 8192),
        Looping(x, 8, 2048, aligned=False),
        *(Looping(x, 1, span) for span in (128, 1024)),
        Looping(x, 1, 16, across_blocks=True),
        *(Looping(x, 8, span, scale_per_lane=True) for span in (4, 8, 32)),
    ]


register(
    Kernel(
        Looping,
        DynamicArguments,
        lambda variant: f"elementwise.dynamic.{'columns' if variant.scale_per_lane else 'looping'}",
        shipped=_looping("uint16") + _looping("uint32"),
        candidates=functools.partial(_that_hold, _LOOPING_TILES),
        **_DYNAMIC,
    )
)


class Settle(NamedTuple):
    rank: int = 4


class SettleArguments(NamedTuple):
    scales: Any = "*fp32"
    space: Any = Space()
    highest: Any = "fp32"


register(Kernel(Settle, SettleArguments, "elementwise.dynamic.settle", shipped=[Settle()]))
