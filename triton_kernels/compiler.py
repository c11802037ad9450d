"""Compile one variant, with no GPU, into the image that csrc/cuda/kernel_table.cpp reads."""

from __future__ import annotations

import re
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .signatures import Signature, signature_of
from .tiles import Tile
from .variants import Variant


def compile_kernel(signature: Signature, tile: Tile, architecture: int) -> Any:
    names = signature.function.arg_names
    source = ASTSource(
        signature.function,
        {name: signature.types.get(name, "constexpr") for name in names},
        {name: tl.constexpr(value) for name, value in signature.constants.items()},
        {
            (names.index(name),): [["tt.divisibility", alignment]]
            for name, alignment in signature.vector_pointers.items()
        },
    )
    # A fused multiply-add rounds once where the numerics round twice.
    options = {"num_warps": tile.warps, "num_stages": 1, "enable_fp_fusion": False}
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)


def _parameter_widths(ptx: str) -> str:
    """One digit per parameter, its size in bytes. Triton appends scratch pointers of its own."""
    declaration = ptx[ptx.index(".entry") :].partition(")")[0]
    return "".join(str(int(bits) // 8) for bits in re.findall(r"\.param \.\D(\d+)", declaration))


def pack_image(
    signature: Signature, tile: Tile, entry: str, shared: int, widths: str, cubin: bytes
) -> bytes:
    """A line of text that says how to launch the kernel, then its binary."""
    elements = signature.constants["VECTORS"] * signature.constants["LANES"]
    fields = (
        "fusedops",
        entry,
        32 * tile.warps,
        shared,
        elements,
        tile.repeats,
        widths,
        len(cubin),
    )
    return " ".join(map(str, fields)).encode() + b"\n" + cubin


def compile_image(variant: Variant, tile: Tile, architecture: int) -> bytes:
    signature = signature_of(variant, tile, architecture)
    kernel = compile_kernel(signature, tile, architecture)
    built = kernel.metadata
    if built.num_warps != tile.warps or built.global_scratch_size or built.profile_scratch_size:
        raise RuntimeError("Triton built a kernel that needs scratch memory or extra warps")
    widths = _parameter_widths(kernel.asm["ptx"])
    return pack_image(signature, tile, built.name, built.shared, widths, kernel.asm["cubin"])
