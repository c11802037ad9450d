"""The quantizer by which diffusers gets packed layers, from a folder or from a single file."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.utils import CustomDtype
from diffusers.quantizers import auto
from torch import Tensor

from fusedops._formats.names import GGUF_NAMES
from fusedops._formats.weight import PackedWeight
from fusedops._parameter.tensor import PackedTensor, assign
from fusedops._runtime.hooks import Hook
from fusedops.checkpoints._contents import Contents
from fusedops.checkpoints._locating import read_files
from fusedops.checkpoints._rows import Rows, as_dense_checkpoint
from fusedops.nn._diffusion import Saver, note_packing
from fusedops.nn._recipe import METHOD, Request

from . import _placing


def _entry(name: str, tensor: Any, dense_modules: list[str]) -> Tensor | PackedWeight:
    """diffusers has read a GGUF file, and split and renamed its tensors."""
    if not hasattr(tensor, "quant_type"):
        return tensor
    data, qtype = tensor.as_tensor().view(torch.uint8), GGUF_NAMES[tensor.quant_type]
    if qtype == "BF16":
        return data.view(torch.bfloat16)
    if data.dim() == 2 and not {*dense_modules} & {*name.split(".")}:
        return PackedWeight.gguf(data, qtype)
    return torch.ops.fusedops.dequantize_gguf.default(data, qtype, torch.float32)


class Loader(Saver):
    """The host calls these methods in their order. It loads the dense tensors itself."""

    use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: Any, pre_quantized: bool = True) -> None:
        super().__init__(quantization_config)
        self._forget()

    def _forget(self) -> None:
        self._contents: Any = None
        self._model: Any = None
        self._keys: list[str] = []  # the host holds this list, as the checkpoint's keys
        self._added: dict[str, Tensor] = {}  # to the next state dict that the host loads

    def update_torch_dtype(self, torch_dtype: Any) -> torch.dtype:
        stated = getattr(self.quantization_config, "compute_dtype", None)
        self._dtype = torch_dtype or stated or torch.float32
        return self._dtype

    def maybe_update_loaded_keys(self, loaded_keys: Any, checkpoint_files: list[str]) -> list[str]:
        stated = self.quantization_config.to_dict()
        config = {"quantization_config": None if "quantize" in stated else stated}
        self._contents = read_files(checkpoint_files, config).whole()
        return self._keys

    def preprocess_model(
        self, model: Any, keep_in_fp32_modules: Any = (), state_dict: Any = None, **_: Any
    ) -> None:
        if state_dict is not None:
            dense = getattr(self.quantization_config, "modules_to_not_convert", None) or []
            entries = {name: _entry(name, tensor, dense) for name, tensor in state_dict.items()}
            self._contents = Contents("GGUF", Path("the checkpoint"), [], entries=entries)
        tensors, sources = as_dense_checkpoint(self._contents)
        self._put_packed(model, tensors)
        for name, weight in model.named_parameters():
            if isinstance(weight, PackedTensor):
                is_wide = {*keep_in_fp32_modules} & {*name.split(".")}
                dtype = torch.float32 if is_wide else self._dtype
                assign(weight, PackedTensor.on(weight.packing.with_dtype(dtype)))
        for name, tensor in tensors.items():
            if isinstance(tensor, Rows):
                self._added[name] = tensor.dense(torch.float32)
        _placing.warn_of_decoding(sources)

        held = model.state_dict(keep_vars=True)
        dense = {name for name, blank in held.items() if not isinstance(blank, PackedTensor)}
        self._model, self._keys[:] = model, tensors.keys() | (model.state_dict().keys() - dense)
        if state_dict is not None:
            state_dict.clear()
            state_dict.update(tensors | self._added)

    def _put_packed(self, model: Any, tensors: dict[str, Tensor]) -> None:
        contents = self._contents
        for name, blank in model.state_dict().items():
            if blank.dim() == 2 and (rows := tensors.get(name, blank)).shape != blank.shape:
                cause = f"its shape is {[*rows.shape]}, but the config needs {[*blank.shape]}"
                raise contents.error(name, cause)
        if recipe := self.quantization_config.to_dict().get("quantize"):
            _placing.quantize(model, tensors, contents, recipe)
        else:
            _placing.keep_packed(model, tensors, contents)
        _placing.leave_the_files(model, contents)
        note_packing(model, [""])

    def get_special_dtypes_update(self, model: Any, torch_dtype: Any) -> dict[str, Any]:
        """accelerate works out a parameter's size from a dtype."""
        return {
            name: CustomDtype.INT4 if weight.element_size() < 0.58 else torch.int8
            for name, weight in model.named_parameters()
            if isinstance(weight, PackedTensor)
        }

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        return {place: size * 0.85 for place, size in max_memory.items()}  # room for the scales

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        """Its last call has the final map. The host moves whatever is not for the disk."""
        if self._model is None or device_map is None:
            return
        weights = dict(self._model.named_parameters())
        for start in (path for path, place in device_map.items() if place == "disk"):
            for path, module in self._model.get_submodule(start).named_modules(prefix=start):
                if isinstance(module._parameters.get("weight"), PackedTensor):
                    self._added |= _placing.as_bytes(self._model, path, weights)

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        if self._model is None:  # a single file, which comes to `preprocess_model` whole
            return state_dict
        names = self._model.state_dict(keep_vars=True)
        dense = {
            name: tensor
            for name, tensor in state_dict.items()
            if name in names and not isinstance(names[name], PackedTensor)
        }
        added, self._added = self._added, {}
        return dense | added

    def check_if_quantized_param(
        self, model: Any, value: Any, name: str, *args: Any, **kwargs: Any
    ) -> bool:
        path, _, key = name.rpartition(".")
        return key in getattr(model.get_submodule(path), "_keys", ())

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        self._forget()
        self.quantization_config = Request()
        return model


def registrations(keeps_packed: Callable[[], bool]) -> list[Hook]:
    """In diffusers' tables of quantizers and of their configs."""
    quantizers: Any = auto.AUTO_QUANTIZER_MAPPING
    configs: Any = auto.AUTO_QUANTIZATION_CONFIG_MAPPING

    def taking_over(method: str) -> list[Hook]:
        their_quantizer, their_config = quantizers[method], configs[method]

        def quantizer(config: Any, pre_quantized: bool = True) -> Any:
            kind = Loader if keeps_packed() and pre_quantized else their_quantizer
            return kind(config, pre_quantized=pre_quantized)

        def config(stated: dict[str, Any]) -> Any:
            """bitsandbytes' config class needs that library, and our reader does not."""
            is_ours = keeps_packed() and method != "gguf" and "_load_in_4bit" in stated
            return Request(stated) if is_ours else their_config.from_dict(stated)

        return [
            Hook(quantizers, method, their_quantizer, quantizer),
            Hook(configs, method, their_config, SimpleNamespace(from_dict=config)),
        ]

    ours = [Hook(quantizers, METHOD, None, Loader), Hook(configs, METHOD, None, Request)]
    methods = ("gguf", "bitsandbytes_4bit", "bitsandbytes_8bit")
    return ours + [hook for method in methods for hook in taking_over(method)]
