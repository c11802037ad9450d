"""What a packed variant means to Triton."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..formats import GGUF_BLOCKS, GGUF_FLOATS
from ..tiles import Tile
from ..variants import FLOATS, Packed
from . import decoders, gguf, kernel

_DIVISOR = ("u32", "u32", "u32")


def _types(offset: str) -> dict[str, Any]:
    result, operand = (("*u8", stride, stride, stride, "i32") for stride in ("i64", offset))
    return {
        "parts": (result, *[operand] * 6),
        **dict.fromkeys(("cells", "minors", "majors"), "u32"),
        **dict.fromkeys(("patches_across", "patches_down"), _DIVISOR),
        "settings": (_DIVISOR, ("u64", "u64"), "i64", offset, "*u8", "u32", "u32", "u32", "fp32"),
    }


@dataclass(frozen=True)
class Form:
    """What a decoder knows when it is compiled."""

    layout: str
    block_octets: int = 0  # of a GGUF block
    block_bytes: int = 0
    floats: str = ""  # the dtype of an ordinary GGUF tensor
    four_bits: bool = False
    indexed: bool = False
    nested: bool = False


def _decoder(layout: str, name: str) -> tuple[Any, Form]:
    if name in GGUF_FLOATS:
        return decoders.plain, Form(layout, floats=GGUF_FLOATS[name])
    if name in GGUF_BLOCKS:
        elements, size = GGUF_BLOCKS[name]
        return getattr(gguf, name.lower()), Form(layout, elements // 8, size)
    if name.startswith(("stream", "indexed")):
        indexed = name.startswith("indexed")
        return decoders.stream, Form(layout, four_bits=name.endswith("4"), indexed=indexed)
    if name == "nested":
        return decoders.bnb4, Form(layout, nested=True)
    return getattr(decoders, name), Form(layout)


def parts_of_signature(variant: Packed, tile: Tile) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    decode, form = _decoder(variant.layout, variant.decoder)
    results = FLOATS if variant.result == "common" else (variant.result,)
    constants = {"DECODE": decode, "FORM": form, "RESULTS": results, "HEIGHT": tile.repeats}
    return kernel.packed, _types("i64" if variant.layout == "general" else "u32"), constants
