"""diffusers: GGUF and NVFP4 weights, which it dequantizes in every forward pass."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops._core.dtypes import WIDE_FLOATS
from fusedops._formats.names import GGUF_NAMES, QUANTIZED_GGUF_TYPES
from fusedops._ops.packed import dequantize_nvfp4

from ._patching import Patch, has_kernels, sample_bytes

TESTED_VERSION = "0.43"

_dequantize_gguf = torch.ops.fusedops.dequantize_gguf.default


def _decoded(weight: Any, dtype: torch.dtype) -> Tensor | None:
    number = getattr(weight, "quant_type", None)
    if number not in QUANTIZED_GGUF_TYPES or dtype not in WIDE_FLOATS:
        return None
    data = weight.as_tensor()
    if not has_kernels(data):
        return None
    data = data if data.dtype == torch.uint8 else data.view(torch.uint8)
    return _dequantize_gguf(data, GGUF_NAMES[number], dtype)


def _gguf_tensor(host: Any, tensor: Any) -> Any:
    weight = _decoded(tensor, torch.float16)  # the dtype that callers expect
    return NotImplemented if weight is None else weight


def _gguf_linear(host: Any, self: Any, inputs: Tensor) -> Any:
    """Straight to the compute dtype: going through float16 would round twice, in two passes."""
    weight, bias = _decoded(self.weight, self.compute_dtype), self.bias
    if weight is None:
        return NotImplemented
    return F.linear(inputs, weight, None if bias is None else bias.to(weight.dtype))


def _nvfp4_tensor(host: Any, weight: Tensor, weight_scale: Tensor, weight_scale_2: Tensor) -> Any:
    return _nvfp4(weight, weight_scale, weight_scale_2, torch.float32)


def _nvfp4(weight: Tensor, scales: Tensor, outer: Tensor, dtype: torch.dtype) -> Any:
    is_ours = type(weight) in (Tensor, torch.nn.Parameter) and scales.dtype == torch.float8_e4m3fn
    if not (is_ours and has_kernels(weight) and dtype in WIDE_FLOATS):
        return NotImplemented
    return dequantize_nvfp4(weight, scales, outer, dtype)


def _nvfp4_linear(host: Any, self: Any, inputs: Tensor) -> Any:
    has_fp4_matmul = inputs.is_cuda and host.is_flashinfer_available()
    if has_fp4_matmul and torch.cuda.get_device_capability(inputs.device)[0] >= 10:
        return NotImplemented
    weight = _nvfp4(self.weight, self.weight_scale, self.weight_scale_2, self.compute_dtype)
    return weight if weight is NotImplemented else F.linear(inputs, weight, self.bias)


def _gguf_sample(host: Any) -> Any:
    return host.GGUFParameter(sample_bytes(4, 144), quant_type=host.gguf.GGMLQuantizationType.Q4_K)


def _probe_gguf_linear(host: Any, forward: Any) -> Tensor:
    layer = host.GGUFLinear(256, 4, bias=True, compute_dtype=torch.float32)
    layer.weight = _gguf_sample(host)
    layer.bias.data = torch.arange(4, dtype=torch.float32) * 50
    return forward(layer, torch.eye(256, dtype=torch.float32))


def _nvfp4_sample() -> tuple[Tensor, Tensor, Tensor]:
    return sample_bytes(4, 16) * 4, sample_bytes(4, 2).view(torch.float8_e4m3fn), torch.tensor(3.0)


def _probe_nvfp4_linear(host: Any, forward: Any) -> Tensor:
    layer = host.BFLNVFP4Linear(32, 4, compute_dtype=torch.float32)
    layer.weight.data, layer.weight_scale, layer.weight_scale_2 = _nvfp4_sample()
    layer.bias.data = torch.arange(4, dtype=torch.float32)
    return forward(layer, torch.eye(32, dtype=torch.float32))


PATCHES = [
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
