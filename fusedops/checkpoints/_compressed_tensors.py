"""compressed-tensors' layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedops._core.dtypes import FLOAT8
from fusedops._formats.bit_streams import as_words
from fusedops._formats.weight import PackedWeight

from ._floats import scaled
from ._reading import Method, Options, Unclaimed, check_g_idx, groups_in, the_one_that_fits

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", "dense"),
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_GROUP_KEYS = ("format", "weights")
_PARTS = ("", "_packed", "_scale", "_zero_point", "_shape", "_g_idx", "_global_scale")


def _checked(options: Options) -> Options:
    sparsity = options.inner("sparsity_config")
    sparsity.text("format", "dense", ["dense"])
    options.must_lack("transform_config", "transformed weights")
    if "quantization_config" in options.values:  # the oldest releases nest it
        options = options.inner("quantization_config")
    for settings in (options, *options.each_of("config_groups", _GROUP_KEYS)):
        settings.text("format", "dense", _FORMATS)
    return options


def _block(scheme: Options, columns: int) -> list[int] | None:
    """None for the whole matrix."""
    size = scheme.number("group_size", -1)
    usual = "group" if size > 0 else "channel" if "group_size" in scheme.values else "tensor"
    strategy = scheme.text("strategy", usual, _STRATEGIES)
    if strategy == "block":
        return scheme.block("block_structure")
    if strategy == "tensor":
        return None
    return [1, size if "group" in strategy and size > 0 else max(columns, 1)]


def _zero_points(scheme: Options, parts: dict[str, Any]) -> Tensor | None:
    zeros = parts["_zero_point"]
    if not scheme.flag("symmetric", True):
        if zeros is None:
            raise ValueError("weight_zero_point is missing")
        return zeros
    if zeros is not None and (zeros.dtype == torch.int32 or zeros.float().any()):
        raise ValueError("it is symmetric, but has zero points")
    return None


def _of_bytes(scheme: Options, parts: dict[str, Any]) -> PackedWeight:
    q, is_float = parts[""], scheme.text("type", "int", ["int", "float"]) == "float"
    if q.dtype not in (FLOAT8 if is_float else (torch.int8,)) or q.dim() < 2:
        raise ValueError(f"weight is {q.dtype} {list(q.shape)}, which is not compressed")
    block = _block(scheme, q.shape[-1]) or [max(size, 1) for size in q.shape[-2:]]
    if groups_in(parts["_g_idx"], block[1]) is not None:
        raise ValueError("weight_g_idx is read only for pack-quantized weights")
    return scaled(q, parts["_scale"], _zero_points(scheme, parts), block)


def _of_nibbles(scheme: Options, parts: dict[str, Any]) -> PackedWeight:
    packed, scales, size = parts["_packed"], parts["_scale"], scheme.number("group_size")
    if (
        scheme.number("num_bits") != 4
        or size not in (16, 32)
        or scales.numel() * size != packed.numel() * 2
    ):
        raise ValueError("packed floats must have 4 bits and a scale per group of 16 or 32")
    if groups_in(parts["_g_idx"], size) is not None:
        raise ValueError("weight_g_idx is read only for pack-quantized weights")
    if (parts["_global_scale"] is None) != (size == 32):
        raise ValueError("NVFP4 needs a weight_global_scale, and MXFP4 has none")
    if size == 32:
        return PackedWeight.mxfp4(packed, scales)
    return PackedWeight.nvfp4(packed, scales, parts["_global_scale"], divide=True)


def _of_words(scheme: Options, parts: dict[str, Any]) -> PackedWeight:
    packed, bits, shape = parts["_packed"], scheme.number("num_bits", 8), parts["_shape"]
    if (
        shape is None
        or shape.shape != (packed.dim(),)
        or shape[:-1].tolist() != [*packed.shape[:-1]]
    ):
        raise ValueError(f"weight_shape does not fit weight_packed {list(packed.shape)}")
    rows, columns = map(int, shape[-2:])
    if (
        1 <= bits <= 8
        and 32 % bits
        and columns > 32 // bits
        and packed.shape[-1] == -(-columns // (32 // bits))
    ):
        raise ValueError(f"its {bits}-bit words may be padded, as old releases wrote them")
    if not 0 <= columns <= 32 * packed.shape[-1]:
        raise ValueError(f"weight_shape does not fit weight_packed {list(packed.shape)}")

    block = _block(scheme, columns) or [max(rows, 1), max(columns, 1)]
    zeros = _zero_points(scheme, parts)
    blank = packed.new_empty((), dtype=torch.int8).expand(*shape)
    is_packed = zeros is None or zeros.dtype == torch.int32
    plain = scaled(blank, parts["_scale"], None if is_packed else zeros, block)

    def per_row(tensor: Tensor) -> Tensor:
        return tensor if block[0] == 1 else tensor[..., torch.arange(rows) // block[0], :]

    if not is_packed:
        zeros = as_words(per_row(plain.zero_points).long() + 2 ** (bits - 1), bits, -2)
    check_g_idx(parts["_g_idx"], columns, plain.scales.shape[-1])
    g_idx = groups_in(parts["_g_idx"], block[1])
    return PackedWeight.pack_quantized(
        packed, per_row(plain.scales), zeros, bits, block[1], columns, g_idx
    )


def _layer(layer: str, file: Unclaimed) -> None:
    name = layer + ".weight"
    parts: dict[str, Any] = {suffix: file.take_any(name + suffix) for suffix in _PARTS}
    if (parts[""] is None) == (parts["_packed"] is None):
        raise ValueError("it needs either weight or weight_packed")
    if parts["_g_idx"] is not None and (parts["_g_idx"] == -1).all():  # never filled in
        parts["_g_idx"] = None

    def make(scheme: Options) -> PackedWeight:
        is_float = scheme.text("type", "int", ["int", "float"]) == "float"
        if parts["_packed"] is not None and is_float:
            return _of_nibbles(scheme, parts)
        if parts["_global_scale"] is not None:
            raise ValueError("only NVFP4 has a weight_global_scale")
        return (_of_bytes if parts["_packed"] is None else _of_words)(scheme, parts)

    schemes = [
        group.inner("weights") for group in file.options.each_of("config_groups", _GROUP_KEYS)
    ]
    file.add(
        name,
        the_one_that_fits([scheme for scheme in schemes if scheme.values], make),
        name + "_scale",
    )


METHOD = Method({".weight_scale": _layer}, _checked)
