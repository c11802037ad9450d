"""diffusers: GGUF and NVFP4 weights, which it would dequantize in every forward pass."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.quantizers.bfl import utils as nvfp4
from torch import Tensor

from fusedops._core.dtypes import WIDE_FLOATS
from fusedops._formats.checking import Stored
from fusedops._formats.names import GGUF_NAMES, QUANTIZED_GGUF_TYPES
from fusedops._formats.products import dense
from fusedops._ops.packed import dequantize_nvfp4
from fusedops._runtime.hooks import Hook, wrapping
from fusedops._runtime.paths import force_path

from ._diffusers_loader import registrations

_dequantize_gguf = torch.ops.fusedops.dequantize_gguf.default
_linear = torch.ops.fusedops.linear.default


def _has_kernels(tensor: Tensor) -> bool:
    """Elsewhere our reference would be no faster than the host."""
    return tensor.is_cpu or (tensor.is_cuda and not torch.version.hip)


def _blocks(weight: Any) -> tuple[Tensor, str] | None:
    """The bytes and the type of a GGUF parameter that we have kernels for."""
    number = getattr(weight, "quant_type", None)
    if number not in QUANTIZED_GGUF_TYPES or not _has_kernels(data := weight.as_tensor()):
        return None
    return data if data.dtype == torch.uint8 else data.view(torch.uint8), GGUF_NAMES[number]


def _in_usual_dtype(qtype: str, data: Tensor, *_: Any) -> Tensor:
    """The host's own code gives float16 for these, and float32 for the IQ types."""
    is_half = qtype[0] == "Q" and qtype not in ("Q1_0", "Q2_0")
    return _dequantize_gguf(data, qtype, torch.float16 if is_half else torch.float32)


def _gguf_tensor(theirs: Any, tensor: Any) -> Any:
    blocks = _blocks(tensor)
    return theirs(tensor) if blocks is None else _in_usual_dtype(blocks[1], blocks[0])


def _product(inputs: Tensor, stored: Stored, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    bias = None if bias is None else bias.to(dtype)
    if inputs.dtype == dtype != torch.float64:
        return _linear(inputs, *stored, bias)
    return F.linear(inputs, dense(stored, dtype), bias)  # autocast decides, or it raises


def _gguf_linear(theirs: Any, self: Any, inputs: Tensor) -> Any:
    blocks = _blocks(self.weight)
    if blocks is None or self.compute_dtype not in WIDE_FLOATS:
        return theirs(self, inputs)
    return _product(inputs, Stored.of(blocks[1], (), blocks[0]), self.bias, self.compute_dtype)


def _is_nvfp4(weight: Tensor, scales: Tensor) -> bool:
    is_plain = type(weight) in (Tensor, torch.nn.Parameter)
    return is_plain and scales.dtype == torch.float8_e4m3fn and _has_kernels(weight)


def _nvfp4_tensor(theirs: Any, weight: Tensor, weight_scale: Tensor, weight_scale_2: Tensor) -> Any:
    if not _is_nvfp4(weight, weight_scale):
        return theirs(weight, weight_scale, weight_scale_2)
    return dequantize_nvfp4(weight, weight_scale, weight_scale_2, torch.float32)


def _nvfp4_linear(theirs: Any, self: Any, inputs: Tensor) -> Any:
    has_fp4_matmul = inputs.is_cuda and nvfp4.is_flashinfer_available()
    if has_fp4_matmul and torch.cuda.get_device_capability(inputs.device)[0] >= 10:
        return theirs(self, inputs)
    if not _is_nvfp4(self.weight, self.weight_scale) or self.compute_dtype not in WIDE_FLOATS:
        return theirs(self, inputs)
    tensors = (self.weight, self.weight_scale, None, None, self.weight_scale_2)
    return _product(inputs, Stored.of("nvfp4", (0, 0, 0), *tensors), self.bias, self.compute_dtype)


def _sample_bytes(*shape: int) -> Tensor:
    """Small enough to be finite as any float. They leave the random generator alone."""
    return (torch.arange(torch.Size(shape).numel()) * 37 % 59).to(torch.uint8).view(shape)


def _layer_call(columns: int, **tensors: Tensor) -> tuple[Any, Tensor]:
    """A real layer's parameters would be empty under accelerate's `init_empty_weights`."""
    bias = torch.arange(4, dtype=torch.float32) * 50
    layer = SimpleNamespace(**tensors, bias=bias, compute_dtype=torch.float32)
    return layer, torch.eye(columns, dtype=torch.float32)


def _agreeing(hook: Hook, *sample: Any) -> Hook:
    """We compute in the host's place, so a change to its formula must not go unnoticed."""
    expected, actual = hook.theirs(*sample), hook.ours(*sample)
    tolerance = expected.abs().max().item() / 64  # the host rounds in 16 bits along the way
    is_alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not (is_alike and tolerance > 0 and actual.allclose(expected, rtol=0, atol=tolerance)):
        raise ValueError(f"{hook.owner.__name__}.{hook.name} gives other values")
    return hook


def _nvfp4_hooks() -> list[Hook]:
    tensors = {
        "weight": _sample_bytes(4, 16) * 4,
        "weight_scale": _sample_bytes(4, 2).view(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(3.0),
    }
    of_tensor = wrapping(nvfp4, "dequantize_nvfp4", _nvfp4_tensor)
    of_layer = wrapping(nvfp4.BFLNVFP4Linear, "forward", _nvfp4_linear)
    return [
        _agreeing(of_tensor, *tensors.values()),
        _agreeing(of_layer, *_layer_call(32, **tensors)),
    ]


def _gguf_hooks() -> list[Hook]:
    host: Any = importlib.import_module("diffusers.quantizers.gguf.utils")
    kinds, known = host.gguf.GGMLQuantizationType, host.SUPPORTED_GGUF_QUANT_TYPES
    weight = host.GGUFParameter(_sample_bytes(4, 144), quant_type=kinds.Q4_K)
    of_tensor = wrapping(host, "dequantize_gguf_tensor", _gguf_tensor)
    of_layer = wrapping(host.GGUFLinear, "forward_native", _gguf_linear)
    added = [kind for kind in kinds if kind in QUANTIZED_GGUF_TYPES and kind not in known]
    readers = {kind: functools.partial(_in_usual_dtype, GGUF_NAMES[kind]) for kind in added}
    return [
        _agreeing(of_tensor, weight),
        # This module has imported the function by name.
        of_tensor._replace(
            owner=importlib.import_module("diffusers.quantizers.gguf.gguf_quantizer")
        ),
        _agreeing(of_layer, *_layer_call(256, weight=weight)),
        Hook(host, "SUPPORTED_GGUF_QUANT_TYPES", known, [*known, *added]),
        *(Hook(host.dequantize_functions, kind, None, reader) for kind, reader in readers.items()),
    ]


def hooks(keeps_packed: Callable[[], bool]) -> list[Hook]:
    with (
        torch.device("cpu"),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        force_path("auto"),
    ):
        of_gguf = _gguf_hooks() if importlib.util.find_spec("gguf") else []  # the host needs it
        return [*of_gguf, *_nvfp4_hooks(), *registrations(keeps_packed)]
