"""The kernels that turn a packed weight into values, and values into a packed weight."""

from __future__ import annotations

from itertools import product, starmap
from typing import Any, NamedTuple

from ..arguments import Dense, Divisor, PackedWeight
from ..codes import REQUANTIZED_AT_ONCE
from ..dtypes import FLOATS
from ..encoders import ENCODERS
from ..formats import ROWS, SCALE_TABLE, TABLE
from ..rows import Row
from .row import Kernel, Tile, Variant, device_code, register


class Decode(NamedTuple):
    """Dequantizes a packed weight."""

    decoder: str
    rows: int = 1  # that a thread decodes eight neighbours of
    down: bool = False  # it stores vectors down the columns
    aligned: bool = True  # if not, it takes any strides and reads and writes single elements
    bits: int = 0  # per code, if the kernel serves one width alone
    indexed: bool = False  # a table gives each column's group
    nested: bool = False  # the scales are codes too
    looks_up: bool = False  # ids say which rows
    result: str = "common"


class DecodeArguments(NamedTuple):
    result: Any = Dense()
    weight: Any = PackedWeight()
    ids: Any = Dense()  # to look up: the weight's row for each of the result's
    cells: Any = "u32"
    minors: Any = "u32"
    majors: Any = "u32"
    patches_across: Any = Divisor()
    patches_down: Any = Divisor()


def _decode(row: Row) -> list[Decode]:
    optional = [part.slot for part in row.parts if part.optional]
    choices = {
        "indexed": (False, True) if TABLE in optional else (False,),
        "nested": (False, True) if SCALE_TABLE in optional else (False,),
    }
    variants: list[Decode] = []
    for indexed, nested in product(*choices.values()):
        plain = Decode(row.decoder, indexed=indexed, nested=nested)
        for cell, bits in product(row.cells, (0, 4) if "bits" in row.options else (0,)):
            variants.append(
                plain._replace(rows=1 if cell == "one" else 8, down=cell == "down", bits=bits)
            )
        if not row.block:  # a file's blocks are aligned
            variants.append(plain._replace(aligned=False))
    lookups = [variant._replace(looks_up=True) for variant in variants if variant.rows == 1]
    return variants + lookups if row.cells else lookups


def _decode_constants(variant: Decode, tile: Tile) -> dict[str, Any]:
    """`repeats` is a patch's height."""
    results = FLOATS if variant.result == "common" else (variant.result,)
    constants = device_code("decode.forms.constants_of")(variant)
    return constants | {"RESULTS": results, "HEIGHT": tile.repeats}


def _decode_tiles(variant: Decode) -> list[Tile]:
    if variant.rows == 1:
        return [*starmap(Tile, product((4, 8), (1, 2, 4)))]
    return [*starmap(Tile, product((4, 8), [1], (1, 2, 4, 8, 32)))]


register(
    Kernel(
        Decode,
        DecodeArguments,
        "decode.kernel.dequantize",
        shipped=[each for row in ROWS.values() for each in _decode(row)],
        tile=lambda variant: Tile(
            4, 2 if variant.aligned and variant.rows == 1 else 1, min(variant.rows, 4)
        ),
        constants=_decode_constants,
        types=lambda variant: {"index": "u32", "offset": "u32" if variant.aligned else "i64"},
        candidates=_decode_tiles,
    )
)


def row_decoder_of(variant: Variant) -> dict[str, Any]:
    """The constants that decode any one row, from those fields of a variant that Decode has too."""
    fields = {name: value for name, value in variant._asdict().items() if name in Decode._fields}
    return device_code("decode.forms.constants_of")(Decode(**fields, looks_up=True))


class Requantize(NamedTuple):
    """Turns a packed weight into FP8 rows. It is only compiled when it is needed."""

    decoder: str
    parts: int  # of a row
    bits: int = 0
    indexed: bool = False
    nested: bool = False


class RequantizeArguments(NamedTuple):
    codes: Any = "*u8"
    scales: Any = "*fp32"
    weight: Any = PackedWeight()


register(
    Kernel(
        Requantize,
        RequantizeArguments,
        "decode.requantizing.requantize",
        shipped=[],
        tile=Tile(REQUANTIZED_AT_ONCE // 8 // 32),
        constants=lambda variant, tile: row_decoder_of(variant) | {"PARTS": variant.parts},
        types=lambda variant: {"index": "u32", "offset": "u32"},
    )
)


class Encode(NamedTuple):
    """Packs a dense weight."""

    encoder: str
    x: str  # only the width counts
    span: int  # the elements of one group that a program holds at a time
    lanes: int = 8


class EncodeArguments(NamedTuple):
    out: Any = "*u8"
    x: Any = "*{x}"
    scales: Any = "*u8"
    zero_points: Any = "*u8"
    global_scales: Any = "*fp32"
    groups: Any = "i64"
    groups_per_matrix: Any = "i64"
    group: Any = "i32"
    dtype: Any = "i32"
    symmetric: Any = "i32"


def _encode(name: str) -> list[Any]:
    encoder = ENCODERS[name]
    spans = [64] if encoder.family == "table" else [32, 64, 128, 1024, 4096]
    return [Encode(name, "uint16", span) for span in ([encoder.group] if encoder.group else spans)]


def _encode_tiles(variant: Encode) -> list[Tile]:
    tiles = starmap(Tile, product((2, 4, 8), (2, 4)))
    return [tile for tile in tiles if 32 * tile.warps * tile.depth * variant.lanes >= variant.span]


register(
    Kernel(
        Encode,
        EncodeArguments,
        "encode.kernel.pack",
        shipped=[each for name in ENCODERS for each in _encode(name)],
        tile=lambda variant: Tile(
            4, 2 if variant.span in (16, 256) else 4
        ),  # a search needs many registers
        constants=lambda variant, tile: (
            device_code("encode.kernel.constants_of")(variant) | {"DEPTH": tile.depth}
        ),
        vectors=lambda variant: {"x": variant.x, "out": "uint8"},
        candidates=_encode_tiles,
    )
)
