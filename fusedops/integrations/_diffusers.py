"""diffusers: GGUF and NVFP4 weights, which it would dequantize in every forward pass."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops._core.dtypes import WIDE_FLOATS
from fusedops._formats.checking import Stored
from fusedops._formats.names import GGUF_NAMES, QUANTIZED_GGUF_TYPES
from fusedops._formats.products import dense
from fusedops._ops.packed import dequantize_nvfp4

from ._patching import (
    Applied,
    Patch,
    has_kernels,
    prepare_all,
    release_of,
    sample_bytes,
    version_of,
)

_TESTED_VERSION = "0.43"

_dequantize_gguf = torch.ops.fusedops.dequantize_gguf.default
_linear = torch.ops.fusedops.linear.default


def _blocks(weight: Any) -> tuple[Tensor, str] | None:
    """The bytes and the type of a GGUF parameter that we have kernels for."""
    number = getattr(weight, "quant_type", None)
    if number not in QUANTIZED_GGUF_TYPES or not has_kernels(data := weight.as_tensor()):
        return None
    return data if data.dtype == torch.uint8 else data.view(torch.uint8), GGUF_NAMES[number]


def _in_usual_dtype(qtype: str, data: Tensor, *_: Any) -> Tensor:
    """The host's own code gives float16 for these, and float32 for the IQ types."""
    is_half = qtype[0] == "Q" and qtype not in ("Q1_0", "Q2_0")
    return _dequantize_gguf(data, qtype, torch.float16 if is_half else torch.float32)


def _gguf_tensor(host: Any, tensor: Any) -> Any:
    blocks = _blocks(tensor)
    return NotImplemented if blocks is None else _in_usual_dtype(blocks[1], blocks[0])


def _product(inputs: Tensor, stored: Stored, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    bias = None if bias is None else bias.to(dtype)
    if inputs.dtype == dtype != torch.float64:
        return _linear(inputs, *stored, bias)
    return F.linear(inputs, dense(stored, dtype), bias)  # autocast decides, or it raises


def _gguf_linear(host: Any, self: Any, inputs: Tensor) -> Any:
    blocks = _blocks(self.weight)
    if blocks is None or self.compute_dtype not in WIDE_FLOATS:
        return NotImplemented
    return _product(inputs, Stored.of(blocks[1], (), blocks[0]), self.bias, self.compute_dtype)


def _is_nvfp4(weight: Tensor, scales: Tensor) -> bool:
    is_plain = type(weight) in (Tensor, torch.nn.Parameter)
    return is_plain and scales.dtype == torch.float8_e4m3fn and has_kernels(weight)


def _nvfp4_tensor(host: Any, weight: Tensor, weight_scale: Tensor, weight_scale_2: Tensor) -> Any:
    if not _is_nvfp4(weight, weight_scale):
        return NotImplemented
    return dequantize_nvfp4(weight, weight_scale, weight_scale_2, torch.float32)


def _nvfp4_linear(host: Any, self: Any, inputs: Tensor) -> Any:
    has_fp4_matmul = inputs.is_cuda and host.is_flashinfer_available()
    if has_fp4_matmul and torch.cuda.get_device_capability(inputs.device)[0] >= 10:
        return NotImplemented
    if not _is_nvfp4(self.weight, self.weight_scale) or self.compute_dtype not in WIDE_FLOATS:
        return NotImplemented
    tensors = (self.weight, self.weight_scale, None, None, self.weight_scale_2)
    return _product(inputs, Stored.of("nvfp4", (0, 0, 0), *tensors), self.bias, self.compute_dtype)


def _gguf_sample(host: Any) -> Any:
    return host.GGUFParameter(sample_bytes(4, 144), quant_type=host.gguf.GGMLQuantizationType.Q4_K)


def _stand_in(**tensors: Tensor) -> Any:
    """A real layer's parameters would be empty under accelerate's `init_empty_weights`."""
    bias = torch.arange(4, dtype=torch.float32) * 50
    return SimpleNamespace(**tensors, bias=bias, compute_dtype=torch.float32)


def _probe_gguf_linear(host: Any, forward: Any) -> Tensor:
    return forward(_stand_in(weight=_gguf_sample(host)), torch.eye(256, dtype=torch.float32))


def _nvfp4_sample() -> tuple[Tensor, Tensor, Tensor]:
    return sample_bytes(4, 16) * 4, sample_bytes(4, 2).view(torch.float8_e4m3fn), torch.tensor(3.0)


def _probe_nvfp4_linear(host: Any, forward: Any) -> Tensor:
    weight, scale, outer = _nvfp4_sample()
    layer = _stand_in(weight=weight, weight_scale=scale, weight_scale_2=outer)
    return forward(layer, torch.eye(32, dtype=torch.float32))


_PATCHES = [
    Patch(
        "diffusers.quantizers.gguf.utils",
        "dequantize_gguf_tensor",
        "tensor",
        _gguf_tensor,
        lambda host, function: function(_gguf_sample(host)),
        copies=["diffusers.quantizers.gguf.gguf_quantizer"],
        needs="gguf",
    ),
    Patch(
        "diffusers.quantizers.gguf.utils",
        "GGUFLinear.forward_native",
        "self, inputs",
        _gguf_linear,
        _probe_gguf_linear,
        needs="gguf",
    ),
    Patch(
        "diffusers.quantizers.bfl.utils",
        "dequantize_nvfp4",
        "weight, weight_scale, weight_scale_2",
        _nvfp4_tensor,
        lambda host, function: function(*_nvfp4_sample()),
    ),
    Patch(
        "diffusers.quantizers.bfl.utils",
        "BFLNVFP4Linear.forward",
        "self, inputs",
        _nvfp4_linear,
        _probe_nvfp4_linear,
    ),
]


def _more_gguf_types() -> list[Applied]:
    host = importlib.import_module("diffusers.quantizers.gguf.utils")
    known = host.SUPPORTED_GGUF_QUANT_TYPES
    kinds = host.gguf.GGMLQuantizationType
    added = [kind for kind in kinds if kind in QUANTIZED_GGUF_TYPES and kind not in known]
    readers = {kind: functools.partial(_in_usual_dtype, GGUF_NAMES[kind]) for kind in added}
    return [
        Applied(host, "SUPPORTED_GGUF_QUANT_TYPES", known, [*known, *added]),
        *(
            Applied(host.dequantize_functions, kind, None, reader)
            for kind, reader in readers.items()
        ),
    ]


def prepare(keeps_packed: Callable[[], bool]) -> list[Applied]:
    prepared = prepare_all("diffusers", _TESTED_VERSION, _PATCHES)
    reads_gguf = any(patch.name == "dequantize_gguf_tensor" for patch in prepared)
    if release_of(version_of("diffusers")) >= release_of(_TESTED_VERSION):
        loader = importlib.import_module("._diffusers_loader", __package__)
        prepared += loader.registrations(keeps_packed)
    return prepared + (_more_gguf_types() if reads_gguf else [])
