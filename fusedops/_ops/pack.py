"""The op that encodes groups, and `pack`, which makes a PackedWeight of its results."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from fusedops._core import dtypes
from fusedops._core.checks import BadArgument, Result, check_contiguous, check_device, check_tensor
from fusedops._core.samples import random_activations
from fusedops._formats import encoding, weighted_search
from fusedops._formats.bit_streams import as_words
from fusedops._formats.weight import PackedWeight
from fusedops._triton_kernels.facts.encoders import ENCODERS, TABLES, Encoder

from .registry import Op, register

_NESTED_BLOCK = 256


def encoder_of(format: str) -> Encoder:
    if format not in ENCODERS:
        raise BadArgument(f"format is '{format}', but must be one of {', '.join(ENCODERS)}")
    return ENCODERS[format]


def _check(dense: Tensor, format: str, group: int, symmetric: bool, global_scale: Any) -> Result:
    check_tensor("dense", dense, dtypes.FLOATS)
    encoder = encoder_of(format)
    if dense.dim() < 2:
        raise BadArgument(f"dense has shape {list(dense.shape)}, but must be [..., N, K]")
    if group != encoder.group if encoder.group else not 0 < group <= 2**30 or group % 8:
        needed = encoder.group or "a multiple of 8 up to 2^30"
        raise BadArgument(f"group_size is {group}, but {format} needs {needed}")
    *rows, columns = dense.shape
    if columns % group:
        raise BadArgument(
            f"dense has {columns} columns, which is no multiple of the {group} in a group of "
            f"{format}"
        )
    if not symmetric and (encoder.block_bytes or not encoder.offset):
        raise BadArgument("symmetric is False, but only int4 and int8 have zero points")
    if (global_scale is None) == (format == "nvfp4"):
        raise BadArgument("global_scale is for nvfp4, which needs it")
    if global_scale is not None:
        check_tensor("global_scale", global_scale, [torch.float32])
        check_device("global_scale", global_scale, "dense", dense)
        if list(global_scale.shape) != rows[:-1]:
            raise BadArgument(
                f"global_scale has shape {list(global_scale.shape)}, but needs {rows[:-1]}"
            )
        check_contiguous("global_scale", global_scale)

    def part(per_group: int, dtype: torch.dtype) -> Result:
        return Result([*rows, columns // group * per_group], dtype, (), is_flat=True)

    scales = part(int(not encoder.block_bytes), getattr(torch, encoder.scales, dense.dtype))
    codes = part(encoder.block_bytes or group * encoder.bits // 8, torch.uint8)
    return codes._replace(others=(scales, part(int(not symmetric), torch.int8)))


def _reference(dense: Tensor, *rest: Any) -> list[Tensor]:
    parts = _check(dense, *rest).parts
    found = encoding.encode(dense, *rest) if dense.numel() else []
    blanks = [dense.new_empty(part.shape, dtype=part.dtype) for part in parts[len(found) :]]
    return [tensor.view(part.shape) for tensor, part in zip(found, parts, strict=False)] + blanks


register(
    Op(
        "pack",
        "Tensor dense, str format, int group_size, bool symmetric=True, Tensor? global_scale=None",
        _check,
        lambda shape, device: (random_activations(shape, device), "int4", 8, False),
        reference=_reference,
        outs=("out", "out_scales", "out_zero_points"),
    )
)


def _encoded(
    dense: Tensor, format: str, group: int, *rest: Any, importance: Tensor | None = None
) -> tuple[Tensor, ...]:
    is_whole = group > 0 and group % 8 == 0 and dense.shape[-1] % group == 0
    if importance is None or dense.is_meta or dense.numel() == 0 or not is_whole:
        return torch.ops.fusedops.pack.default(dense, format, group, *rest)  # or its error
    with torch.autocast(dense.device.type, enabled=False):
        return weighted_search.encode(dense, format, group, *rest, importance=importance.detach())


def _check_importance(importance: Any, dense: Tensor, format: str) -> None:
    if format not in weighted_search.FORMATS:
        raise BadArgument(f"importance is for {', '.join(weighted_search.FORMATS)}, not {format}")
    if not isinstance(importance, Tensor):
        raise BadArgument(f"importance is a {type(importance).__name__}, but must be a tensor")
    *stack, _, columns = dense.shape
    if [*importance.shape] not in ([columns], [*stack, columns]):
        raise BadArgument(
            f"importance has shape {[*importance.shape]}, but needs {[*stack, columns]}"
        )
    if importance.is_complex() or not ((importance >= 0) & importance.isfinite()).all():
        raise BadArgument("importance must be finite, and not negative")


def _padded(dense: Tensor, multiple: int) -> Tensor:
    missing = -dense.shape[-1] % multiple
    return torch.constant_pad_nd(dense, [0, missing]) if missing else dense


@functools.cache
def _nested_code() -> list[float]:
    """bitsandbytes' levels for scales: more of them in each larger power of ten."""
    sizes = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu")
        sizes += (10 ** (decade - 6) * ((edges[:-1] + edges[1:]) / 2)).tolist()
    return sorted([*sizes, *(-size for size in sizes), 0, 1])


def _beside(tensor: Tensor, levels: list[float]) -> Tensor:
    """On its device, without waiting for the kernels there."""
    return torch.tensor(levels, dtype=torch.float32, device="cpu").to(
        tensor.device, non_blocking=True
    )


def _nest(absmax: Tensor) -> tuple[Tensor, ...]:
    """The codes of the scales; and their own scales, levels and offset."""
    # Added in float64 and kept to 16 bits, so that the order of the sum does not show.
    offset = (absmax.sum(dtype=torch.float64) / max(len(absmax), 1)).float()
    offset = (offset.view(torch.int32) & -256).view(torch.float32)
    blocks = _padded(absmax - offset, _NESTED_BLOCK).view(-1, _NESTED_BLOCK)
    sizes, code = blocks.abs().amax(1), _beside(absmax, _nested_code())
    blocks /= torch.where(sizes == 0, 1, sizes)[:, None]
    codes = torch.bucketize(blocks, (code[:-1] + code[1:]) / 2, out_int32=True)
    return codes.flatten()[: len(absmax)].to(torch.uint8), sizes, code, offset


def _with_table(dense: Tensor, format: str, group: int, nested: bool) -> PackedWeight:
    """Its blocks run on from row to row."""
    rows = _padded(dense.flatten(), group)[None] if dense.shape[-1] % group else dense
    packed, absmax, _ = _encoded(rows, format, group)
    absmax, *outer = _nest(absmax.flatten()) if nested else [absmax.flatten()]
    packed, code = packed.view(-1, 1)[: (dense.numel() + 1) // 2], _beside(dense, TABLES[format])
    return PackedWeight.bnb4(packed, absmax, code, group, dense.shape, *outer)


def _nvfp4(dense: Tensor) -> PackedWeight:
    size = dense.new_zeros(dense.shape[:-2], dtype=torch.float32)
    if dense.numel():
        lowest, highest = dense.aminmax() if dense.dim() == 2 else dense.flatten(-2).aminmax(dim=-1)
        size = torch.maximum(highest, -lowest).float()
    outer = size / torch.full_like(size, 448 * 6)
    outer = torch.where(outer < 2**-100, 1, outer).nan_to_num(torch.nan, torch.nan)
    return pack_nvfp4(dense, outer)


def pack_nvfp4(dense: Tensor, outer: Tensor) -> PackedWeight:
    """With a given scale for each matrix."""
    packed, scales, _ = _encoded(dense, "nvfp4", 16, True, outer)
    return PackedWeight.nvfp4(packed, scales.view(torch.float8_e4m3fn), outer)


def _affine(
    dense: Tensor, format: str, group: int, symmetric: bool, importance: Tensor | None
) -> PackedWeight:
    columns = dense.shape[-1]
    if is_per_row := group in (-1, columns):
        dense = _padded(dense, 8)  # zeros change no range
        importance = importance if importance is None else _padded(importance, 8)
        group = dense.shape[-1] or 8
    codes, scales, zeros = _encoded(dense, format, group, symmetric, importance=importance)
    group = max(columns, 1) if is_per_row else group
    if format == "int4":
        words = None if symmetric else as_words(zeros + 8, 4, -2)
        packed = codes.flatten().view(torch.int32).view(*codes.shape[:-1], codes.shape[-1] // 4)
        return PackedWeight.pack_quantized(packed, scales, words, 4, group, columns)
    dtype = torch.int8 if format == "int8" else torch.float8_e4m3fn
    q = codes[..., :columns].contiguous().view(dtype)
    return PackedWeight.affine(q, scales, None if symmetric else zeros, [1, group])


def spelled(format: Any) -> Any:
    """In any letter case. In capitals, MXFP4 and NVFP4 are GGUF's types, which have no encoder."""
    names = {name.lower(): name for name in ENCODERS}
    is_other = not isinstance(format, str) or format in ("MXFP4", "NVFP4")
    return str(format) if is_other else names.get(format.lower(), format)


def usual_group(format: str, columns: int) -> int:
    """-1 is a whole row."""
    if format == "int4":
        return next((size for size in (128, 64, 32) if columns % size == 0), -1)
    return ENCODERS[format].group or (64 if format in TABLES else -1)


def pack(
    dense: Tensor,
    format: str,
    *,
    group_size: int | None = None,
    symmetric: bool = True,
    nested: bool = False,
    importance: Tensor | None = None,
) -> PackedWeight:
    """Quantizes a weight `[..., N, K]`, to tensors that the format's own library reads.

    Args:
        dense: float16, bfloat16 or float32.
        format: Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, nf4, fp4, mxfp4, mxfp8, nvfp4, int4,
            int8 or fp8.
        group_size: weights per scale, where the format leaves that open: a multiple of 8, or -1 for
            a whole row. By default int8 and fp8 have rows, nf4 and fp4 have 64, and int4 has the
            first of 128, 64, 32 and a row that divides K.
        symmetric: if False, int4 and int8 get zero points.
        nested: nf4 and fp4 quantize their scales too.
        importance: `[K]`, or `[..., K]` for a stack: how much each column's error counts, such as
            the mean square of its input. For GGUF's types and int4.
    """
    format = spelled(format)
    try:
        if not isinstance(dense, Tensor):
            raise BadArgument(f"dense is a {type(dense).__name__}, but must be a tensor")
        encoder = encoder_of(format)
        _check(dense[..., :0] if dense.dim() > 1 else dense, "int8", 8, True, None)
        if group_size is not None and not hasattr(group_size, "__index__"):
            raise BadArgument(f"group_size is {group_size!r}, but must be an integer")
        group = (
            usual_group(format, dense.shape[-1])
            if group_size is None
            else operator.index(group_size)
        )
        if nested and format not in TABLES:
            raise BadArgument("nested is True, but only nf4 and fp4 nest their scales")
        if importance is not None:
            _check_importance(importance, dense, format)
        if encoder.family != "affine":
            outer = (
                dense.new_empty(dense.shape[:-2], dtype=torch.float32)
                if format == "nvfp4"
                else None
            )
            _check(dense[..., :0] if format in TABLES else dense, format, group, symmetric, outer)
    except BadArgument as error:
        raise RuntimeError(f"pack: {error}") from None

    dense = dense.detach()
    if encoder.family == "affine":
        return _affine(dense, format, group, bool(symmetric), importance)
    if format in TABLES:
        return _with_table(dense, format, group, nested)
    if format == "nvfp4":
        return _nvfp4(dense)
    codes, scales, _ = _encoded(dense, format, group, importance=importance)
    if encoder.block_bytes:
        return PackedWeight.gguf(codes, format)
    if format == "mxfp4":
        return PackedWeight.mxfp4(codes, scales)
    return PackedWeight.affine(
        codes.view(torch.float8_e4m3fn), scales.view(torch.float8_e8m0fnu), None, [1, group]
    )
