"""dequantize_weight, and the ops that spell it out for one format each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._core.checks import BadArgument, Result, check_dtype
from fusedops._core.dtypes import RESULTS
from fusedops._core.symbolic import as_tensor
from fusedops._formats import reference, samples
from fusedops._formats.checking import Checked, Stored, find_row
from fusedops._formats.names import gguf_name
from fusedops._formats.spelling import Respelled

from .registry import Op, register

# How an op takes a weight of any format: the fields of a Stored.
WEIGHT = (
    "Tensor codes, Tensor? scales, Tensor? zeros, Tensor? table, Tensor? outer_scales, "
    "Tensor? scale_table, str format, SymInt[]? options"
)
_OUT_DTYPE = "ScalarType? out_dtype=None"


def _register(
    name: str, arguments: str, sample: Any, weight: Callable[..., tuple[Stored, bool]]
) -> Op:
    at = arguments.split(", ").index(_OUT_DTYPE)

    def check(*args: Any) -> Result:
        stored, transposed = weight(*args)
        w, dtype = Checked(stored), args[at] or torch.float32
        if transposed and w.is_row:
            shape = list(stored.codes.shape)
            raise BadArgument(
                f"{w.parts[0].name} has shape {shape}, but needs at least {len(shape) + 1} "
                "dimensions"
            )
        check_dtype("out_dtype", dtype, RESULTS)
        return Result(
            [*w.stack, w.K, w.N] if transposed else w.shape, dtype, (), is_flat=w.row.flat
        )

    def dequantize(*args: Any) -> Tensor:
        stored, transposed = weight(*args)
        values = reference.dequantize(Checked(stored), args[at])
        return values.mT if transposed else values

    def respell(named: dict[str, Any]) -> dict[str, Any]:
        w = Respelled(weight(*named.values())[0])
        return named | {
            part.name: w.tensors[slot] for slot, part in w.parts.items() if part.name in named
        }

    traits: dict[str, Any] = {"reference": dequantize, "weight": weight, "respell": respell}
    has_scales = arguments.count("Tensor") > 1
    return register(
        Op(name, arguments, check, sample, gradient="weight" if has_scales else None, **traits)
    )


_register(
    "dequantize_weight",
    f"{WEIGHT}, {_OUT_DTYPE}",
    lambda *at: (*samples.WEIGHTS["int4"](*at)._arguments, torch.bfloat16),
    lambda *args: (Stored(*args[:-1]), False),
)
_GGUF = _register(
    "dequantize_gguf",
    f"Tensor data, str qtype, {_OUT_DTYPE}",
    samples.gguf,
    lambda data, qtype, _: (
        Stored.of(find_row("qtype", qtype, only_blocks=True).name, (), data),
        False,
    ),
)
_BNB4 = _register(
    "dequantize_bnb4",
    "Tensor packed, Tensor absmax, Tensor code, int blocksize, SymInt[] shape, "
    "Tensor? nested_absmax=None, Tensor? nested_code=None, Tensor? nested_offset=None, "
    f"{_OUT_DTYPE}",
    samples.bnb4,
    lambda packed, absmax, code, size, shape, outer, table, offset, _: (
        Stored.of("bnb4", (size, *shape), packed, absmax, offset, code, outer, table),
        False,
    ),
)
_MXFP4 = _register(
    "dequantize_mxfp4",
    f"Tensor packed, Tensor scales, {_OUT_DTYPE}, bool transpose=False",
    samples.mxfp4,
    lambda packed, scales, _, transpose: (Stored.of("mxfp4", (), packed, scales), transpose),
)
_NVFP4 = _register(
    "dequantize_nvfp4",
    f"Tensor packed, Tensor scales, Tensor? global_scale=None, {_OUT_DTYPE}, "
    "bool divide=False, bool high_first=False, bool swizzled=False",
    samples.nvfp4,
    lambda packed, scales, outer, _, *flags: (
        Stored.of("nvfp4", [int(flag) for flag in flags], packed, scales, None, None, outer),
        False,
    ),
)
_GPTQ = _register(
    "dequantize_gptq",
    "Tensor qweight, Tensor scales, Tensor? qzeros, Tensor? g_idx, int bits, int group_size, "
    f"{_OUT_DTYPE}, int version=1, bool transpose=False",
    samples.gptq,
    lambda qweight, scales, qzeros, g_idx, bits, size, _, version, transpose: (
        Stored.of("gptq", (bits, size, version), qweight, scales, qzeros, g_idx),
        not transpose,
    ),
)
_AWQ = _register(
    "dequantize_awq",
    f"Tensor qweight, Tensor scales, Tensor? qzeros, int group_size, {_OUT_DTYPE}, "
    "bool transpose=False",
    samples.awq,
    lambda qweight, scales, qzeros, size, _, transpose: (
        Stored.of("awq", (size,), qweight, scales, qzeros),
        not transpose,
    ),
)
_PACKED = _register(
    "dequantize_packed",
    "Tensor packed, Tensor scales, Tensor? zero_points, int bits, int group_size, "
    f"SymInt columns, {_OUT_DTYPE}",
    samples.pack_quantized,
    lambda packed, scales, zeros, bits, size, columns, _: (
        Stored.of("pack_quantized", (bits, size, columns), packed, scales, zeros),
        False,
    ),
)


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
    return _GGUF.call(out, data, gguf_name(qtype), out_dtype)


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
    offset = as_tensor(nested_offset)
    return _BNB4.call(out, *leading, offset, out_dtype)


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
    return _MXFP4.call(out, packed, scales, out_dtype, transpose)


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
    outer = as_tensor(global_scale)
    leading = (packed, scales, outer, out_dtype)
    return _NVFP4.call(out, *leading, divide, high_first, swizzled)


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
        g_idx: each row's group, `[K]` or `[..., K]`. A GPU clamps it to the groups that exist.
        bits: 2, 3, 4 or 8.
        group_size: -1 for one group.
        version: 1 stores each zero less one; 2 stores it as it is.
        transpose: give `[..., N, K]`, the layout of a linear layer's weight.
    """
    leading = (qweight, scales, qzeros, g_idx, bits, group_size, out_dtype)
    return _GPTQ.call(out, *leading, version, transpose)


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
    return _AWQ.call(out, *leading, transpose)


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
    return _PACKED.call(out, *leading, out_dtype)
