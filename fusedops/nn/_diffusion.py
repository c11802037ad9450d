"""Tells a diffusers model that it is packed, so that it is saved as such."""

from __future__ import annotations

from typing import Any

import torch
from diffusers import DiffusersQuantizer, ModelMixin
from diffusers.configuration_utils import FrozenDict
from torch.nn import Module

from fusedops._parameter.tensor import PackedTensor

from ._convert import dequantize_model
from ._recipe import Request
from ._settings import KEY


class Saver(DiffusersQuantizer):
    is_serializable = is_trainable = is_compileable = True

    def get_state_dict_and_metadata(self, state_dict: Any, safe_serialization: bool = False) -> Any:
        def is_placeholder(key: str) -> bool:
            return key.endswith("weight") and key.removesuffix("weight") + KEY in state_dict

        return {key: each for key, each in state_dict.items() if not is_placeholder(key)}, {}

    def dequantize(self, model: Any) -> Any:
        return dequantize_model(model)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        pass

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        return model


def _add_placeholders(model: Module, state: Any, prefix: str, metadata: Any) -> None:
    """FLUX's loader of LoRAs looks each weight up in the state dict, for its width."""
    for name, weight in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        if name not in state and isinstance(weight, PackedTensor):
            state[name] = torch.empty(0, weight.shape[-1], dtype=weight.dtype, device=weight.device)


def _models_in(root: Module) -> dict[str, Any]:
    return {path: module for path, module in root.named_modules() if isinstance(module, ModelMixin)}


def note_packing(root: Module, paths: list[str]) -> None:
    for start, model in _models_in(root).items():
        if any(path.startswith(start and start + ".") for path in paths):
            if _add_placeholders not in model._state_dict_hooks.values():
                model.register_state_dict_post_hook(_add_placeholders)
            model.hf_quantizer = Saver(Request())
            model.register_to_config(quantization_config=dict(Request()))


def forget_packing(root: Module) -> None:
    for model in _models_in(root).values():
        if isinstance(vars(model).get("hf_quantizer"), Saver):
            del model.hf_quantizer
            kept = {key: each for key, each in model.config.items() if key != "quantization_config"}
            model._internal_dict = FrozenDict(kept)
