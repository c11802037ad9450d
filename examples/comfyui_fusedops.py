"""A ComfyUI custom node that runs ComfyUI-GGUF's weights on fusedops.

Copy this file into ComfyUI's `custom_nodes` folder. Workflows need no change.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

import fusedops

NODE_CLASS_MAPPINGS: dict[str, type] = {}

_QUANTIZED = {
    format.ggml_type: format.name
    for format in fusedops.formats()
    if format.ggml_type and format.bits < 16
}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _blocks(tensor: Any) -> tuple[torch.Tensor, str] | None:
    """The bytes and the type of a quantized GGMLTensor."""
    number = getattr(tensor, "tensor_type", None)
    if number is None or int(number) not in _QUANTIZED or not (tensor.is_cuda or tensor.is_cpu):
        return None
    with torch._C.DisableTorchFunctionSubclass():  # unlike `as_subclass`, this compiles
        return tensor.data, _QUANTIZED[int(number)]


def _serve_dequantize(module: Any) -> None:
    theirs = module.dequantize_tensor

    def dequantize_tensor(tensor: Any, dtype: Any = None, dequant_dtype: Any = None) -> Any:
        blocks = _blocks(tensor)
        if blocks is None or dtype not in _FLOATS:
            return theirs(tensor, dtype, dequant_dtype)
        return torch.ops.fusedops.dequantize_gguf(*blocks, dtype).view(tensor.tensor_shape)

    module.dequantize_tensor = dequantize_tensor


def install(prompt: Any = None) -> Any:
    """Finds ComfyUI-GGUF by its contents, because its modules are named after its folder."""
    for module in [*sys.modules.values()]:
        names = getattr(module, "__dict__", {})
        if {"GGMLTensor", "dequantize_tensor"} <= names.keys() and "_fusedops" not in names:
            _serve_dequantize(module)
            names["_fusedops"] = True
    return prompt


install()
if "server" in sys.modules:  # ComfyUI-GGUF may be loaded after this file
    sys.modules["server"].PromptServer.instance.add_on_prompt_handler(install)
