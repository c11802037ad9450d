"""Packed weights as the tensors and settings of the library that owns their format."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor

from fusedops._core.dtypes import name_of
from fusedops._formats.weight import PackedWeight, checked_of

BITSANDBYTES = ("nf4", "fp4")
_IN_GROUPS = {"type": "float", "num_bits": 4, "strategy": "group"}
# By our name: compressed-tensors' format, and the scheme of its weights.
COMPRESSED_TENSORS: dict[str, tuple[str, dict[str, Any]]] = {
    "int4": ("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group"}),
    "int8": ("pack-quantized", {"type": "int", "num_bits": 8, "strategy": "channel"}),
    "fp8": ("float-quantized", {"type": "float", "num_bits": 8, "strategy": "channel"}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        _IN_GROUPS | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
    ),
    "mxfp4": ("mxfp4-pack-quantized", _IN_GROUPS | {"scale_dtype": "torch.uint8"}),
}


def config_of(
    format: str, group: int | None, dense: list[str], dtype: torch.dtype
) -> dict[str, Any]:
    """A `quantization_config`. `dense` names the linear layers that it leaves alone."""
    if format in BITSANDBYTES:
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": format,
            "bnb_4bit_compute_dtype": name_of(dtype),
            "llm_int8_skip_modules": dense,
        }
    layout, scheme = COMPRESSED_TENSORS[format]
    weights = scheme | {"symmetric": True, "dynamic": False, "group_size": group}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "format": layout, "weights": weights}},
        "ignore": dense,
    }


def _of_bitsandbytes(weight: PackedWeight, dtype: torch.dtype) -> dict[str, Tensor]:
    held, kind = weight.tensors, weight.format
    state = {
        "quant_type": kind,
        "blocksize": checked_of(weight).group,
        "dtype": name_of(dtype),
        "shape": [*weight.shape],
    }
    tensors = {"": held["packed"], ".absmax": held["absmax"], ".quant_map": held["code"]}
    if "nested_absmax" in held:
        offset = float(held["nested_offset"])
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset}
        tensors |= {
            ".nested_absmax": held["nested_absmax"],
            ".nested_quant_map": held["nested_code"],
        }
    text = torch.tensor([*json.dumps(state).encode()], dtype=torch.uint8)
    return tensors | {f".quant_state.bitsandbytes__{kind}": text}


def as_words(weight: PackedWeight) -> PackedWeight:
    """int8 by rows as pack-quantized, which is how vLLM takes it beside 16-bit activations."""
    words, columns = (weight.q.view(torch.uint8) ^ 128).view(torch.int32), weight.shape[-1]
    return PackedWeight.pack_quantized(words, weight.scales, None, 8, columns, columns)


def tensors_of(weight: PackedWeight, dtype: torch.dtype) -> dict[str, Tensor]:
    """By what follows "weight" in their names. `dtype` is the model's."""
    held = weight.tensors
    if weight.format in BITSANDBYTES:
        return _of_bitsandbytes(weight, dtype)
    if weight.format == "nvfp4":  # the library divides by it
        outer = {"_global_scale": held["global_scale"].reciprocal().reshape(1)}
        return {"_packed": held["packed"], "_scale": held["scales"]} | outer
    if weight.format == "mxfp4":
        return {"_packed": held["packed"].flatten(1), "_scale": held["scales"].view(torch.uint8)}
    zeros = {"_zero_point": held["zero_points"]} if "zero_points" in held else {}
    if "q" in held:
        return {"": held["q"], "_scale": held["scales"]} | zeros
    shape = torch.tensor(weight.shape)
    return {"_packed": held["packed"], "_scale": held["scales"], "_shape": shape} | zeros
