"""What a decoder knows when it is compiled."""

from __future__ import annotations

from dataclasses import dataclass, make_dataclass
from typing import Any

from ..facts.formats import row_with
from ..facts.kernels.layout import ProductVariant
from ..facts.kernels.weights import Decode
from ..facts.rows import Row
from . import decoders, gguf, terms


@dataclass(frozen=True)
class Form:
    """The fields of its variant, and some of its format's row."""

    rows: int = 1
    down: bool = False
    aligned: bool = True
    bits: int = 0
    indexed: bool = False
    nested: bool = False
    looks_up: bool = False
    packs_rows: bool = False
    alignment: int = 1
    block_elements: int = 0
    block_bytes: int = 0
    floats: str = ""  # the dtype of an ordinary GGUF tensor
    width: int = 8  # the elements that a GGUF decoder is asked for at once
    for_product: bool = False  # then it is a Layout of facts/kernels/layout.py


def fields_of(row: Row) -> Any:
    """Where each field of a GGUF block starts, as attributes. None for any other format."""
    if row.block is None or row.block.dtype:
        return None
    return make_dataclass(row.name, list(row.block.fields), frozen=True)(**row.block.offsets)


def constants_of(variant: Decode) -> dict[str, Any]:
    row = row_with(variant.decoder)
    known = {
        key: field for key, field in variant._asdict().items() if key not in ("decoder", "result")
    }
    known |= {"packs_rows": row.packs_rows, "alignment": row.alignment}
    if row.block is None:
        decode = getattr(decoders, row.decoder)
    elif row.block.dtype:
        decode, known["floats"] = decoders.plain, row.block.dtype
    else:
        decode = getattr(gguf, row.decoder.lower())
        known |= {"block_elements": row.block.elements, "block_bytes": row.block.size}
    return {"DECODE": decode, "FIELDS": fields_of(row), "FORM": Form(**known)}


def terms_of(variant: ProductVariant) -> dict[str, Any]:
    """A format's functions for a product. One serves for all of a GGUF type's."""
    row = row_with(variant.decoder)
    found = {
        name.upper(): getattr(terms, f"{row.decoder}_{name}", None)
        for name in ("constants", "fetch", "scale", "levels")
    }
    found["CONSTANTS"] = found["CONSTANTS"] or terms.no_constants
    found["LEVELS"] = found["LEVELS"] or getattr(gguf, row.decoder.lower())
    return found | {"FIELDS": fields_of(row)}
