"""The packed formats, a row each. A weight is `[..., N, K]`: a stack, output and input features."""

from __future__ import annotations

from typing import Any

from . import dtypes
from .codes import Flag, Slot
from .rows import MOST_ELEMENTS, Block, Let, Part, Product, Row, Rule, pick, up

# As plain integers, which Dynamo can trace.
CODES, SCALES, ZEROS, TABLE, OUTER_SCALES, SCALE_TABLE = SLOTS = range(len(Slot))
DIVIDE, HIGH_FIRST, SWIZZLED, ZERO_PLUS_ONE = map(int, Flag)
_BYTES, _WORDS, _FLOAT32 = ("uint8",), ("int32",), ("float32",)

# By name: entries, and the signed bytes in each.
CODEBOOKS = {
    "IQ2_XXS": (256, 8),
    "IQ2_XS": (512, 8),
    "IQ2_S": (1024, 8),
    "IQ3_XXS": (256, 4),
    "IQ3_S": (512, 4),
    "IQ1_S": (2048, 8),
}
# What a nibble stands for. They follow the codebooks, as float32.
LEVELS = {
    "IQ4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "DOUBLED_E2M1": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
}
_BOOK_SIZES = {name: count * size for name, (count, size) in CODEBOOKS.items()}
_BOOK_SIZES |= dict.fromkeys(LEVELS, 64)
BOOK_OFFSETS = {name: sum(list(_BOOK_SIZES.values())[:at]) for at, name in enumerate(_BOOK_SIZES)}
BOOK_BYTES = sum(_BOOK_SIZES.values())

# `d` is a float16 scale and `m` an offset. Codes may be split into their `low` and `high` bits.
BLOCKS = {
    "Q4_0": Block(2, 32, dict(d=2, codes=16)),
    "Q4_1": Block(3, 32, dict(d=2, m=2, codes=16)),
    "Q5_0": Block(6, 32, dict(d=2, high=4, low=16)),
    "Q5_1": Block(7, 32, dict(d=2, m=2, high=4, low=16)),
    "Q8_0": Block(8, 32, dict(d=2, codes=32)),
    "Q2_K": Block(10, 256, dict(scales=16, codes=64, d=2, m=2), group=16),
    "Q3_K": Block(11, 256, dict(high=32, low=64, low_scales=8, high_scales=4, d=2), group=16),
    "Q4_K": Block(12, 256, dict(d=2, m=2, scales=12, codes=128)),
    "Q5_K": Block(13, 256, dict(d=2, m=2, scales=12, high=32, low=128)),
    "Q6_K": Block(14, 256, dict(low=128, high=64, scales=16, d=2), group=16),
    "IQ4_NL": Block(20, 32, dict(d=2, codes=16), codebook=True),
    "IQ4_XS": Block(23, 256, dict(d=2, high_scales=2, low_scales=4, codes=128), codebook=True),
    "IQ3_S": Block(21, 256, dict(d=2, low=64, high=8, signs=32, scales=4), codebook=True),
    "IQ3_XXS": Block(18, 256, dict(d=2, indices=64, words=32), codebook=True),
    "IQ2_S": Block(22, 256, dict(d=2, low=32, signs=32, high=8, scales=8), 16, codebook=True),
    "IQ2_XS": Block(17, 256, dict(d=2, words=64, scales=8), group=16, codebook=True),
    "IQ2_XXS": Block(16, 256, dict(d=2, groups=64), codebook=True),
    "IQ1_S": Block(19, 256, dict(d=2, low=32, words=16), codebook=True),
    "IQ1_M": Block(29, 256, dict(low=32, high=16, scales=8), group=16, codebook=True),
    "TQ1_0": Block(34, 256, dict(first=32, second=16, last=4, d=2)),
    "TQ2_0": Block(35, 256, dict(codes=64, d=2)),
    "MXFP4": Block(39, 32, dict(exponent=1, codes=16)),
    "NVFP4": Block(40, 64, dict(scales=4, codes=32), group=16),
    "Q1_0": Block(41, 128, dict(d=2, signs=16)),
    "Q2_0": Block(42, 64, dict(d=2, codes=16)),
    "F32": Block(0, 1, dict(value=4), dtype="float32"),
    "F16": Block(1, 1, dict(value=2), dtype="float16"),
    "BF16": Block(30, 1, dict(value=2), dtype="bfloat16"),
}
_COMMON_TYPES = ("Q4_0", "Q4_K")
# GGUF's other types, so that an error can name them. No model's weights have one.
UNREAD_TYPES = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"}


def _rows_of_blocks(name: str, size: int, elements: int, of: str = "") -> tuple[Let | Rule, ...]:
    return (
        Let("length", lambda w: w.size(CODES, -1) * w.itemsize),
        Rule(
            lambda w: w.length % size == 0,
            f"{name} has rows of {{length}} bytes, which is no multiple of the {size} bytes in a "
            f"block{of}",
        ),
        Let("N", lambda w: w.size(CODES, -2)),
        Let("K", lambda w: w.length // size * elements),
    )


def _gguf(name: str, block: Block) -> Row:
    def sizes(w: Any) -> tuple[Any, Any]:
        return w.N, up(w.K, block.elements) * block.size // w.itemsize

    return Row(
        name,
        "gguf",
        (),
        _rows_of_blocks("data", block.size, block.elements, f" of {name}"),
        (Part(CODES, "data", (*_BYTES, block.dtype) if block.dtype else _BYTES, "NK", sizes),),
        least_rank=1,
        alignment=16 if block.dtype else min(8, block.size & -block.size),
        products=() if block.dtype else (Product(block.group, is_common=name in _COMMON_TYPES),),
        block=block,
    )


def _nibbles(group: int) -> tuple[Let | Rule, ...]:
    return (
        *_rows_of_blocks("packed", group // 2, group),
        Let("group", lambda w: group),
        Let("groups", lambda w: w.K // group),
    )


_NIBBLES = Part(CODES, "packed", _BYTES, "NK", lambda w: (w.N, up(w.K, 2)))
_G_IDX = Part(TABLE, "g_idx", ("int32", "int64"), "K", lambda w: (w.K,), True, shared=True)


def _groups(dim: int) -> tuple[Let | Rule, ...]:
    """With `g_idx`, a shard of the columns may keep all groups: `dim` of the scales counts them."""
    return (
        Rule(
            lambda w: (w.group_size > 0) | (w.group_size == -1),
            "group_size is {group_size}, but must be positive, or -1 for one group",
        ),
        Let("group", lambda w: pick(w.group_size == -1, MOST_ELEMENTS, w.group_size)),
        Let("least", lambda w: pick(w.group_size == -1, 1, up(w.K, w.group))),
        Let("given", lambda w: pick(w.has(TABLE), w.size(SCALES, dim), 0)),
        Let("groups", lambda w: pick(w.given > w.least, w.given, w.least)),
    )


def _words(fields: Any, w: Any) -> Any:
    return up(fields * w.bits, 32)


_BNB4 = Row(
    "bnb4",
    "bnb4",
    ("blocksize",),
    (
        Rule(
            lambda w: (w.has(OUTER_SCALES) == w.has(ZEROS)) & (w.has(SCALE_TABLE) == w.has(ZEROS)),
            "nested_absmax, nested_code and nested_offset must be given together",
        ),
        Rule(
            lambda w: (w.blocksize > 0) & (w.blocksize % 8 == 0),
            "blocksize is {blocksize}, but must be a positive multiple of 8",
        ),
        Let("group", lambda w: w.blocksize),
        Let("groups", lambda w: up(w.count, w.blocksize)),
        Rule(
            lambda w: (w.rank(SCALES) != 2) | (w.size(SCALES, -1) != w.N) | (w.N == 1),
            "absmax has a column per row of the weight, so bitsandbytes has repacked this layer "
            "for its CPU kernel; pass the tensors of its state_dict",
        ),
    ),
    (
        Part(CODES, "packed", dtypes.ZERO_POINTS, "", lambda w: (up(w.count, 2 * w.itemsize),)),
        Part(
            SCALES, "absmax", _BYTES, "", lambda w: (w.groups,), when=lambda w: w.has(OUTER_SCALES)
        ),
        Part(SCALES, "absmax", dtypes.FLOATS, "", lambda w: (w.groups,)),
        Part(TABLE, "code", _FLOAT32, "", lambda w: (16,)),
        Part(OUTER_SCALES, "nested_absmax", _FLOAT32, "", lambda w: (up(w.groups, 256),), True),
        Part(SCALE_TABLE, "nested_code", _FLOAT32, "", lambda w: (256,), True),
        Part(ZEROS, "nested_offset", dtypes.WIDE_FLOATS, "", lambda w: (1,), True, shared=True),
    ),
    least_rank=0,
    flat=True,
    products=tuple(Product(64, 4, nested=nested, is_common=True) for nested in (False, True)),
)

_MXFP4 = Row(
    "mxfp4",
    "mxfp4",
    (),
    _nibbles(32),
    (
        _NIBBLES,
        Part(SCALES, "scales", (*_BYTES, "float8_e8m0fnu"), "NK", lambda w: (w.N, up(w.K, 32))),
    ),
    least_rank=1,
    block_axis=16,
    cells=("one", "down"),
    products=(Product(32, 4, is_common=True),),
)

_E4M3 = (*_BYTES, "float8_e4m3fn")
_NVFP4 = Row(
    "nvfp4",
    "nvfp4",
    ("divide", "high_first", "swizzled"),
    (
        *_nibbles(16),
        Let(
            "flags",
            lambda w: (
                pick(w.divide, DIVIDE, 0)
                + pick(w.high_first, HIGH_FIRST, 0)
                + pick(w.swizzled, SWIZZLED, 0)
            ),
        ),
    ),
    (
        _NIBBLES,
        # Padded to tiles of 128 x 4.
        Part(
            SCALES,
            "scales",
            _E4M3,
            "",
            lambda w: (up(w.N, 128) * up(w.K, 64) * 512,),
            when=lambda w: w.swizzled,
        ),
        Part(SCALES, "scales", _E4M3, "NK", lambda w: (w.N, up(w.K, 16))),
        Part(
            OUTER_SCALES, "global_scale", dtypes.WIDE_FLOATS, "", lambda w: (1,), True, shared=True
        ),
    ),
    least_rank=1,
    products=(Product(16, 4),),
)

_GPTQ = Row(
    "gptq",
    "stream",
    ("bits", "group_size", "version"),
    (
        Rule(
            lambda w: (w.bits == 2) | (w.bits == 3) | (w.bits == 4) | (w.bits == 8),
            "bits is {bits}, but must be 2, 3, 4 or 8",
        ),
        Rule(
            lambda w: (w.version == 1) | (w.version == 2),
            "version is {version}, but must be 1 or 2",
        ),
        Let("words", lambda w: w.size(CODES, -2)),
        Rule(
            lambda w: w.words * 32 % w.bits == 0,
            "qweight has {words} rows, but 3-bit values need a multiple of 3",
        ),
        Let("N", lambda w: w.size(CODES, -1)),
        Let("K", lambda w: w.words * 32 // w.bits),
        Let("flags", lambda w: pick(w.version == 1, ZERO_PLUS_ONE, 0)),
        *_groups(-2),
    ),
    (
        Part(CODES, "qweight", _WORDS, "KN", lambda w: (_words(w.K, w), w.N), stream="K"),
        Part(SCALES, "scales", dtypes.FLOATS, "KN", lambda w: (w.groups, w.N)),
        Part(ZEROS, "qzeros", _WORDS, "KN", lambda w: (w.groups, _words(w.N, w)), True, stream="N"),
        _G_IDX,
    ),
    cells=("one", "across", "down"),
    read_by_eight=(CODES, SCALES),
    products=(
        Product(128, 4, True, is_common=True),
        Product(32, 4, True),
        Product(128, 8, True),
        Product(128, down=True),
        Product(32, down=True),
        Product(32, 4, True, indexed=True),
    ),
)

_PACK_QUANTIZED = _GPTQ._replace(
    name="pack_quantized",
    options=("bits", "group_size", "columns"),
    steps=(
        Rule(lambda w: (w.bits >= 1) & (w.bits <= 8), "bits is {bits}, but must be from 1 to 8"),
        Let("words", lambda w: w.size(CODES, -1)),
        Rule(
            lambda w: (
                (w.columns >= 0)
                & (w.columns > (w.words - 1) * 32 // w.bits)
                & (w.columns <= w.words * 32 // w.bits)
            ),
            "columns is {columns}, which at {bits} bits does not fill rows of {words} words",
        ),
        Let("N", lambda w: w.size(CODES, -2)),
        Let("K", lambda w: w.columns),
        *_groups(-1),
    ),
    parts=(
        Part(CODES, "packed", _WORDS, "NK", lambda w: (w.N, _words(w.K, w)), stream="K"),
        Part(SCALES, "scales", dtypes.FLOATS, "NK", lambda w: (w.N, w.groups)),
        Part(
            ZEROS,
            "zero_points",
            _WORDS,
            "NK",
            lambda w: (_words(w.N, w), w.groups),
            True,
            stream="N",
        ),
        _G_IDX,
    ),
    products=(
        Product(128, 4, is_common=True),
        Product(32, 4),
        Product(128, 8),
        Product(128),
        Product(32),
        Product(32, 4, indexed=True),
    ),
)

_MLX = Row(
    "mlx",
    "mlx",
    ("bits", "group_size"),
    (
        Rule(lambda w: (w.bits >= 1) & (w.bits <= 8), "bits is {bits}, but must be from 1 to 8"),
        Rule(
            lambda w: (w.group_size > 0) & (w.group_size % 32 == 0),
            "group_size is {group_size}, but must be a positive multiple of 32",
        ),
        Let("words", lambda w: w.size(CODES, -1)),
        Rule(
            lambda w: w.words % w.bits == 0,
            "packed has rows of {words} words, but {bits}-bit codes need a multiple of {bits}",
        ),
        Let("N", lambda w: w.size(CODES, -2)),
        Let("K", lambda w: w.words // w.bits * 32),
        Let("group", lambda w: w.group_size),
        Let("groups", lambda w: up(w.K, w.group)),
    ),
    (
        Part(CODES, "packed", _WORDS, "NK", lambda w: (w.N, _words(w.K, w)), stream="K"),
        Part(SCALES, "scales", dtypes.FLOATS, "NK", lambda w: (w.N, w.groups)),
        Part(ZEROS, "biases", dtypes.FLOATS, "NK", lambda w: (w.N, w.groups)),
    ),
    has_biases=True,
    products=(Product(64, 4), Product(32)),
)

_AWQ = Row(
    "awq",
    "awq",
    ("group_size",),
    (
        Let("N", lambda w: w.size(CODES, -1) * 8),
        Let("K", lambda w: w.size(CODES, -2)),
        *_groups(-2),
    ),
    (
        Part(CODES, "qweight", _WORDS, "KN", lambda w: (w.K, up(w.N, 8))),
        Part(SCALES, "scales", dtypes.FLOATS, "KN", lambda w: (w.groups, w.N)),
        Part(ZEROS, "qzeros", _WORDS, "KN", lambda w: (w.groups, up(w.N, 8)), True),
    ),
    packs_rows=True,
    cells=("across", "down"),
    read_by_eight=(SCALES,),
    products=(Product(128, 4, True, is_common=True), Product(32, 4, True)),
)


def _per_block(w: Any) -> tuple[Any, Any]:
    return up(w.N, w.row_group), up(w.K, w.group)


_AFFINE = Row(
    "affine",
    "affine",
    ("row_group", "group"),
    (
        Rule(
            lambda w: (w.row_group > 0) & (w.group > 0),
            "block_size is [{row_group}, {group}], but needs positive entries",
        ),
        Let("N", lambda w: w.size(CODES, -2)),
        Let("K", lambda w: w.size(CODES, -1)),
        Let("bits", lambda w: 8 * w.itemsize),
        Let("groups", lambda w: up(w.K, w.group)),
    ),
    (
        Part(CODES, "q", dtypes.QUANTIZED, "NK", lambda w: (w.N, w.K)),
        Part(SCALES, "scales", dtypes.SCALES, "NK", _per_block),
        Part(ZEROS, "zero_points", dtypes.ZERO_POINTS, "NK", _per_block, True),
    ),
    cells=(),  # the elementwise kernels dequantize all of it
    products=tuple(Product(group, 8, fp8=fp8) for group in (128, 32) for fp8 in (False, True)),
)

ROWS = {
    row.name: row
    for row in (
        *(_gguf(name, block) for name, block in BLOCKS.items()),
        *(_BNB4, _MXFP4, _NVFP4, _GPTQ, _AWQ, _PACK_QUANTIZED, _AFFINE, _MLX),
    )
}


def row_with(decoder: str) -> Row:
    return next(row for row in ROWS.values() if row.decoder == decoder)
