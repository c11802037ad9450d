"""The packed checkpoint formats. Each op takes the tensors as the checkpoint stores them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.triton_kernels.formats import FORMATS, GGUF_FLOATS, Format

from ..packed import checks, gguf_reference, reference, samples
from ..registry import Op, register
from .parameters import as_tensor

_OUT_DTYPE = "ScalarType? out_dtype=None"
GGUF_NAMES = {row.ggml_type: row.name for row in FORMATS if row.ggml_type is not None}
QUANTIZED_GGUF_TYPES = {number for number, name in GGUF_NAMES.items() if name not in GGUF_FLOATS}

for _op in (
    Op(
        "dequantize_gguf",
        f"Tensor data, str qtype, {_OUT_DTYPE}",
        checks.gguf,
        samples.gguf,
        unpack=gguf_reference.gguf,
    ),
    Op(
        "dequantize_bnb4",
        "Tensor packed, Tensor absmax, Tensor code, int blocksize, SymInt[] shape, "
        "Tensor? nested_absmax=None, Tensor? nested_code=None, Tensor? nested_offset=None, "
        f"{_OUT_DTYPE}",
        checks.bnb4,
        samples.bnb4,
        unpack=reference.bnb4,
    ),
    Op(
        "dequantize_mxfp4",
        f"Tensor packed, Tensor scales, {_OUT_DTYPE}, bool transpose=False",
        checks.mxfp4,
        samples.mxfp4,
        unpack=reference.mxfp4,
    ),
    Op(
        "dequantize_nvfp4",
        f"Tensor packed, Tensor scales, Tensor? global_scale=None, {_OUT_DTYPE}, "
        "bool divide=False, bool high_first=False, bool swizzled=False",
        checks.nvfp4,
        samples.nvfp4,
        unpack=reference.nvfp4,
    ),
    Op(
        "dequantize_gptq",
        "Tensor qweight, Tensor scales, Tensor? qzeros, Tensor? g_idx, int bits, int group_size, "
        f"{_OUT_DTYPE}, int version=1, bool transpose=False",
        checks.gptq,
        samples.gptq,
        unpack=reference.gptq,
    ),
    Op(
        "dequantize_awq",
        f"Tensor qweight, Tensor scales, Tensor? qzeros, int group_size, {_OUT_DTYPE}, "
        "bool transpose=False",
        checks.awq,
        samples.awq,
        unpack=reference.awq,
    ),
    Op(
        "dequantize_packed",
        "Tensor packed, Tensor scales, Tensor? zero_points, int bits, int group_size, "
        f"SymInt columns, {_OUT_DTYPE}",
        checks.pack_quantized,
        samples.pack_quantized,
        unpack=reference.pack_quantized,
    ),
):
    register(_op)
_ops = torch.ops.fusedops


def formats() -> tuple[Format, ...]:
    """Every packed format, with the op that reads it."""
    return FORMATS


def _call(overloads: Any, out: Tensor | None, *args: Any) -> Tensor:
    return overloads.default(*args) if out is None else overloads.out(*args, out=out)


def gguf_name(qtype: str | int) -> str:
    return qtype.upper() if isinstance(qtype, str) else GGUF_NAMES.get(qtype, str(qtype))


def _as_bytes(packed: Tensor) -> Tensor:
    is_fp4 = isinstance(packed, Tensor) and packed.dtype == torch.float4_e2m1fn_x2
    return packed.view(torch.uint8) if is_fp4 else packed


def dequantize_gguf(
    data: Tensor,
    qtype: str | int,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """A GGUF tensor: uint8 `[..., row bytes]` to `[..., elements]`.

    Args:
        data: for F32, F16 and BF16, also a tensor of that dtype.
        qtype: a name such as "Q4_K" in any letter case, `gguf`'s enum, or its number.
        out_dtype: float32 by default.
    """
    return _call(_ops.dequantize_gguf, out, data, gguf_name(qtype), out_dtype)


def dequantize_bnb4(
    packed: Tensor,
    absmax: Tensor,
    code: Tensor,
    blocksize: int,
    shape: Sequence[int],
    nested_absmax: Tensor | None = None,
    nested_code: Tensor | None = None,
    nested_offset: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """bitsandbytes' NF4 and FP4: `code[nibble] * absmax`, in blocks over the flattened result.

    Args:
        packed: contiguous, viewed as any dtype. The high nibble comes first.
        absmax: one float per block. With nested scales it is uint8, and stands for
            `nested_code[absmax] * nested_absmax + nested_offset`.
        code: 16 float32 values.
        nested_absmax: one float32 per 256 blocks.
        out: must be contiguous.
    """
    leading = (packed, absmax, code, blocksize, shape, nested_absmax, nested_code)
    offset = None if nested_offset is None else as_tensor(nested_offset)
    return _call(_ops.dequantize_bnb4, out, *leading, offset, out_dtype)


def dequantize_mxfp4(
    packed: Tensor,
    scales: Tensor,
    out_dtype: torch.dtype | None = None,
    transpose: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """MXFP4 as safetensors files have it: E2M1 nibbles, low first, times a power of two per 32.

    Args:
        packed: uint8 `[..., K / 2]`, or gpt-oss's `[..., K / 32, 16]`.
        scales: uint8 or float8_e8m0fnu `[..., K / 32]`.
        transpose: give `[..., K, N]` in place of `[..., N, K]`.
    """
    return _call(_ops.dequantize_mxfp4, out, _as_bytes(packed), scales, out_dtype, transpose)


def dequantize_nvfp4(
    packed: Tensor,
    scales: Tensor,
    global_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    divide: bool = False,
    high_first: bool = False,
    swizzled: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """NVFP4: E2M1 nibbles times `scale * global_scale`, with a scale per 16.

    Args:
        packed: uint8 `[..., K / 2]`.
        scales: float8_e4m3fn or uint8 `[..., K / 16]`.
        global_scale: one value, or one per matrix.
        divide: use `scale / global_scale`, as compressed-tensors does.
        high_first: the high nibble comes first, as in ComfyUI's files.
        swizzled: the scales are padded to tiles of 128 x 4 in cuBLAS's order, as in the same files.
    """
    outer = None if global_scale is None else as_tensor(global_scale)
    leading = (_as_bytes(packed), scales, outer, out_dtype)
    return _call(_ops.dequantize_nvfp4, out, *leading, divide, high_first, swizzled)


def dequantize_gptq(
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor | None,
    g_idx: Tensor | None,
    bits: int,
    group_size: int,
    out_dtype: torch.dtype | None = None,
    version: int = 1,
    transpose: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """GPTQ, to `[..., K, N]`.

    Args:
        qweight: int32 `[..., K * bits / 32, N]`.
        scales: `[..., groups, N]`.
        qzeros: int32 `[..., groups, N * bits / 32]`. None stands for `2 ** (bits - 1)`.
        g_idx: each row's group, `[K]` or `[..., K]`. It is clamped to the groups that exist.
        bits: 2, 3, 4 or 8.
        group_size: -1 for one group.
        version: 1 stores each zero less one; 2 stores it as it is.
        transpose: give `[..., N, K]`, the layout of a linear layer's weight.
    """
    leading = (qweight, scales, qzeros, g_idx, bits, group_size, out_dtype)
    return _call(_ops.dequantize_gptq, out, *leading, version, transpose)


def dequantize_awq(
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor | None,
    group_size: int,
    out_dtype: torch.dtype | None = None,
    transpose: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """AWQ's 4-bit GEMM layout, to `[..., K, N]`.

    Args:
        qweight: int32 `[..., K, N / 8]`.
        scales: `[..., groups, N]`.
        qzeros: int32 `[..., groups, N / 8]`. None stands for 8.
        group_size: -1 for one group.
        transpose: give `[..., N, K]`, the layout of a linear layer's weight.
    """
    leading = (qweight, scales, qzeros, group_size, out_dtype)
    return _call(_ops.dequantize_awq, out, *leading, transpose)


def dequantize_packed(
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    bits: int,
    group_size: int,
    columns: int,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """compressed-tensors' pack-quantized format, to `[..., N, columns]`.

    Args:
        packed: int32 `[..., N, ceil(columns * bits / 32)]`.
        scales: `[..., N, groups]`.
        zero_points: int32 `[..., ceil(N * bits / 32), groups]`, or None if symmetric.
        bits: from 1 to 8.
        group_size: -1 for one scale per row.
    """
    leading = (packed, scales, zero_points, bits, group_size, columns)
    return _call(_ops.dequantize_packed, out, *leading, out_dtype)
