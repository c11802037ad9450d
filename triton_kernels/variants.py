"""Variant names, and the flat list of those that ship in the wheel.

A name is the layout followed by its options, joined by hyphens. csrc/cuda builds the same names.
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple, get_args

from .dtypes import WIDTHS
from .formats import GGUF_BLOCKS

ARCHITECTURES = (75, 80, 90, 100, 120)


class Affine(NamedTuple):
    layout: str  # runs, straddling, columns, paired, gathered, gathered_columns or strided
    x: str
    out: str
    scale: str = "common"  # one dtype, or any of the common ones
    zero: str = "common"
    rank: int = 3

    @property
    def widths(self) -> tuple[int, ...]:
        """Bytes per element of each operand that is accessed in vectors."""
        scale = (WIDTHS[self.scale],) if self.layout == "paired" else ()
        return (WIDTHS[self.x], WIDTHS[self.out], *scale)


class Quantize(NamedTuple):
    # As for Affine, but not paired. wide and wide_groups are runs with 16 lanes. lean is runs for
    # the usual dtypes, whose scales are cheap enough to find for every 8.
    layout: str
    x_bits: int
    out_bits: int
    scale: str = "common"
    zero: str = "common"
    rank: int = 3

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.x_bits // 8, self.out_bits // 8)


class Dynamic(NamedTuple):
    # resident, resident_along or settle; or a loop: vectors, columns, gathered, along or across.
    layout: str
    x_bits: int
    span: int  # the elements of one block that a program holds at a time
    rank: int = 4

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.x_bits // 8, 1)


class Chain(NamedTuple):
    layout: str  # vector, gathered or strided
    x_bits: int
    out_bits: int
    values: str  # what the program needs: int32, int64, any32 or any64
    slots: int = 16
    rank: int = 3

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.x_bits // 8, self.out_bits // 8)


class Packed(NamedTuple):
    layout: str  # rows, bands, columns or general
    decoder: str  # a GGUF type, a function of packed/decoders.py, or a special case of one
    result: str = "common"  # one dtype, or any of FLOATS


Variant = Affine | Quantize | Dynamic | Chain | Packed
_FAMILIES: dict[str, type[Variant]] = {kind.__name__.lower(): kind for kind in get_args(Variant)}


def name_of(variant: Variant) -> str:
    return "-".join([type(variant).__name__.lower(), *map(str, variant)])


def parse(name: str) -> Variant:
    family, *fields = name.split("-")
    return _FAMILIES[family]._make(int(field) if field.isdigit() else field for field in fields)


def gathers(variant: Variant) -> bool:
    """Whether the input is read one element at a time, while the result is written in vectors."""
    return variant.layout.startswith("gathered")


def lanes_of(variant: Affine | Quantize | Dynamic | Chain) -> int:
    if isinstance(variant, Dynamic):
        return 8 if variant.layout in ("resident", "vectors", "gathered", "columns") else 1
    if variant.layout.startswith("wide"):
        return 16
    if variant.layout == "strided":
        return 1
    # The further apart two threads gather, the more cache lines each load touches.
    return min(16 // max(variant.widths), 8 if gathers(variant) else 16)


FLOATS = ("float16", "bfloat16", "float32")
_BYTES = ("int8", "uint8", "float8_e4m3fn", "float8_e5m2")
_AFFINE_DTYPES = list(product(_BYTES + FLOATS, FLOATS))
_CHAINS = [
    *((8, out, "any32") for out in (8, 16, 32)),
    *((x, out, values) for x, out, values in product((16, 32), (8, 16, 32), ("int32", "any32"))),
    (8, 8, "int64"),
    (8, 64, "int64"),
    (64, 32, "int64"),
    (64, 64, "int64"),
]
_GATHERED = ("gathered", "gathered_columns")
_USUAL = ("float32", "int8")  # scales and zero points; see `usual_rank` in csrc/cuda/affine.cpp
_SPANS = [
    *(("resident", 8 << doublings) for doublings in range(13)),
    *(("resident_along", 2 << doublings) for doublings in range(11)),
    ("vectors", 8192),
    ("gathered", 2048),
    *(("along", span) for span in (128, 1024)),
    ("across", 16),
    *(("columns", span) for span in (4, 8, 32)),
]
_STREAMS = ("stream", "stream4", "indexed", "indexed4")
_DECODERS = {
    "rows": (*GGUF_BLOCKS, "bnb4", "nested", "mxfp4", "nvfp4", "stream", "stream4"),
    "bands": ("awq", *_STREAMS),
    "columns": ("mxfp4", "awq", *_STREAMS),
    "general": ("bnb4", "nested", "mxfp4", "nvfp4", "awq", "stream", "indexed"),
}

PRECOMPILED: list[Variant] = [
    *(
        Affine(layout, *pair)
        for layout, pair in product(("runs", "straddling", "columns"), _AFFINE_DTYPES)
    ),
    *(Affine(layout, x, out) for layout, x, out in product(_GATHERED, _BYTES, FLOATS)),
    *(Affine("strided", x, out, rank=4) for x, out in _AFFINE_DTYPES),
    *(Affine(*row, *_USUAL, rank=1) for row in product(("runs", "strided"), _BYTES, FLOATS)),
    *(Affine("paired", x, x, x, "none") for x in FLOATS),
    *(Affine("paired", x, x, "float32", "none") for x in FLOATS[:2]),
    *(
        Quantize(layout, *bits, rank=4 if layout == "strided" else 3)
        for layout in ("runs", "straddling", "columns", "strided")
        for bits in product((16, 32), (8, 16))
    ),
    *(Quantize(layout, 16, 8) for layout in ("wide", "wide_groups", *_GATHERED)),
    *(Quantize(layout, 16, 8, *_USUAL, rank=1) for layout in ("lean", "straddling")),
    Quantize("gathered", 16, 8, *_USUAL, rank=2),
    *(Dynamic(layout, bits, span) for (layout, span), bits in product(_SPANS, (16, 32))),
    Dynamic("settle", 32, 1),
    *(Chain("vector", *chain) for chain in _CHAINS),
    *(Chain("gathered", 8, out, "any32") for out in (8, 16, 32)),
    *(Chain("strided", *chain, rank=4) for chain in _CHAINS),
    *(Packed(layout, name) for layout, names in _DECODERS.items() for name in names),
]
