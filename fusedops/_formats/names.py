"""The names by which users know the formats."""

from __future__ import annotations

from typing import NamedTuple

from fusedops._triton_kernels.facts.formats import BLOCKS, UNREAD_TYPES

GGUF_NAMES = {block.number: name for name, block in BLOCKS.items()}
QUANTIZED_GGUF_TYPES = {block.number for block in BLOCKS.values() if not block.dtype}


class Format(NamedTuple):
    """A checkpoint format that fusedops can dequantize.

    Attributes:
        name: for GGUF, what `dequantize_gguf` takes as `qtype`.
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
        *(Format(f"packed{bits}", "dequantize_packed", bits) for bits in range(1, 9)),
    )


def gguf_name(qtype: str | int) -> str:
    if isinstance(qtype, str):
        return qtype.upper()
    known = GGUF_NAMES.get(qtype) or UNREAD_TYPES.get(qtype)
    return known or getattr(qtype, "name", f"GGUF type {qtype}")
