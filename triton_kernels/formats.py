"""The table of packed formats. The library and the build both read it, so it imports nothing."""

from __future__ import annotations

from typing import NamedTuple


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


def _gguf(name: str, number: int, elements: int, size: int) -> Format:
    return Format(name, "dequantize_gguf", 8 * size / elements, elements, number)


FORMATS = (
    _gguf("Q4_0", 2, 32, 18),
    _gguf("Q4_1", 3, 32, 20),
    _gguf("Q5_0", 6, 32, 22),
    _gguf("Q5_1", 7, 32, 24),
    _gguf("Q8_0", 8, 32, 34),
    _gguf("Q2_K", 10, 256, 84),
    _gguf("Q3_K", 11, 256, 110),
    _gguf("Q4_K", 12, 256, 144),
    _gguf("Q5_K", 13, 256, 176),
    _gguf("Q6_K", 14, 256, 210),
    _gguf("IQ4_NL", 20, 32, 18),
    _gguf("IQ4_XS", 23, 256, 136),
    _gguf("IQ3_S", 21, 256, 110),
    _gguf("IQ3_XXS", 18, 256, 98),
    _gguf("IQ2_S", 22, 256, 82),
    _gguf("IQ2_XS", 17, 256, 74),
    _gguf("IQ2_XXS", 16, 256, 66),
    _gguf("IQ1_S", 19, 256, 50),
    _gguf("IQ1_M", 29, 256, 56),
    _gguf("TQ1_0", 34, 256, 54),
    _gguf("TQ2_0", 35, 256, 66),
    _gguf("MXFP4", 39, 32, 17),
    _gguf("NVFP4", 40, 64, 36),
    _gguf("F32", 0, 1, 4),
    _gguf("F16", 1, 1, 2),
    _gguf("BF16", 30, 1, 2),
    Format("nf4", "dequantize_bnb4", 4),
    Format("fp4", "dequantize_bnb4", 4),
    Format("mxfp4", "dequantize_mxfp4", 4, 32),
    Format("nvfp4", "dequantize_nvfp4", 4, 16),
    *(Format(f"gptq{bits}", "dequantize_gptq", bits) for bits in (2, 3, 4, 8)),
    Format("awq", "dequantize_awq", 4),
    *(Format(f"packed{bits}", "dequantize_packed", bits) for bits in range(1, 9)),
)

# Elements and bytes per block.
GGUF_BLOCKS = {
    row.name: (row.block, int(row.bits * row.block) // 8)
    for row in FORMATS
    if row.block and row.ggml_type is not None
}

GGUF_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}

# Where each table starts in the bytes of csrc/core/codebooks.h.
CODEBOOKS = {
    "IQ2_XXS": 0,
    "IQ2_XS": 2048,
    "IQ2_S": 6144,
    "IQ3_XXS": 14336,
    "IQ3_S": 15360,
    "IQ1_S": 17408,
    "IQ4": 33792,
}
CODEBOOK_BYTES = 33856
