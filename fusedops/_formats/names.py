"""The names by which users know the formats."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fusedops._core.dtypes import name_of
from fusedops._triton_kernels.facts.formats import BLOCKS, UNREAD_TYPES

GGUF_NAMES = {block.number: name for name, block in BLOCKS.items()}
QUANTIZED_GGUF_TYPES = {block.number for block in BLOCKS.values() if not block.dtype}
_BYTE_CODES = {torch.uint8: "int8", torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8_e5m2"}


class Format(NamedTuple):
    """A checkpoint format that fusedops can dequantize.

    Attributes:
        name: as `pack` takes it and `PackedWeight.format` gives it. For GGUF, also the `qtype`.
        op: the op that reads it.
        bits: stored per weight, without the scales that lie in other tensors.
        block: the weights that share a scale or form a GGUF block; None if the file chooses.
        ggml_type: GGUF's number for the type.
    """

    name: str
    op: str
    bits: float
    block: int | None = None
    ggml_type: int | None = None


def formats() -> tuple[Format, ...]:
    """Every packed format, with the op that reads it."""
    return (
        *(
            Format(
                name,
                "dequantize_gguf",
                8 * block.size / block.elements,
                block.elements,
                block.number,
            )
            for name, block in BLOCKS.items()
        ),
        Format("nf4", "dequantize_bnb4", 4),
        Format("fp4", "dequantize_bnb4", 4),
        Format("mxfp4", "dequantize_mxfp4", 4, 32),
        Format("nvfp4", "dequantize_nvfp4", 4, 16),
        *(Format(f"gptq{bits}", "dequantize_gptq", bits) for bits in (2, 3, 4, 8)),
        Format("awq", "dequantize_awq", 4),
        *(Format(in_words(bits), "dequantize_packed", bits) for bits in range(1, 9)),
        *(Format(f"mlx{bits}", "dequantize_weight", bits) for bits in (2, 3, 4, 5, 6, 8)),
        *(Format(name, "dequantize_per_block", 8) for name in _BYTE_CODES.values()),
        Format("mxfp8", "dequantize_per_block", 8, 32),
    )


def in_words(bits: int) -> str:
    """compressed-tensors' pack-quantized. "int8" is the format with a byte for each code."""
    return "packed8" if bits == 8 else f"int{bits}"


def _has_mx_scales(stored: Any) -> bool:
    return stored.scales.dtype == torch.float8_e8m0fnu and [*stored.options] == [1, 32]


def format_of(stored: Any) -> str:
    """Of a Stored, whose `format` names only the constructor, which several formats may share."""
    bits, *_ = stored.options or [0]
    match stored.format:
        case "bnb4" if stored.table.untyped_storage().device.type != "meta":  # as a fake one's is
            return "nf4" if stored.table[0] == -1 else "fp4"
        case "affine" if _has_mx_scales(stored):
            return "mxfp8"
        case "affine":
            return _BYTE_CODES.get(stored.codes.dtype) or name_of(stored.codes.dtype)
        case "pack_quantized":
            return in_words(bits)
        case "gptq" | "mlx":
            return f"{stored.format}{bits}"
    return stored.format


def gguf_name(qtype: str | int) -> str:
    if isinstance(qtype, str):
        return qtype.upper()
    known = GGUF_NAMES.get(qtype) or UNREAD_TYPES.get(qtype)
    return known or getattr(qtype, "name", f"GGUF type {qtype}")
