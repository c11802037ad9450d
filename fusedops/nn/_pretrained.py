"""Keeps a transformers model's records true when its layers are swapped, and saves it.

`save_pretrained` writes the layers' own keys. Under each dense parameter's name it adds a marker,
which is JSON in a uint8 tensor. Its shape makes transformers without fusedops raise, where it would
otherwise initialise the missing weights at random.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers import PretrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from . import _mixture, _twins
from ._assembled import AssembledLinear
from ._holder import Holder
from ._settings import as_json

METHOD = "fusedops"
UNMARKED = {"needs": 'fusedops.integrations.enable("transformers", packed=True)'}


class SavedConfig(QuantizationConfigMixin):
    def __init__(self) -> None:
        self.quant_method = METHOD


def _marked_state(model: Module) -> dict[str, Tensor]:
    state, owners = model.state_dict(), dict[int, str]()
    for path, module in model.named_modules(remove_duplicate=False):
        if _mixture.is_packed(module):
            for name in _mixture.stack_names(module):
                state[f"{path}.{name}"] = as_json({"transposed": _mixture.is_transposed(module)})
        elif isinstance(module, AssembledLinear):
            state[f"{path}.weight"] = as_json({"parts": len(module.parts)})
        elif isinstance(module, Holder) and len(module._axes) == 2:
            name = f"{path}.weight"
            owner = owners.setdefault(id(module.packed_weight._arguments[0]), name)
            state[name] = as_json(
                {"transposed": _twins.is_transposed(module._dense_class or Module)}
            )
            if owner != name:
                state[name] = as_json({"same_as": owner})
                for key in module._packed_state():
                    del state[f"{path}.{key}"]
    return state


class Saver(HfQuantizer):
    is_trainable = is_compileable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        model._weight_conversions = []  # they are for dense tensors
        model.config.quantization_config = {"quant_method": METHOD}
        return _marked_state(model), {}

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        pass

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        return model


def _models_in(root: Module) -> list[Any]:
    return [module for module in root.modules() if isinstance(module, PreTrainedModel)]


def _configs_in(root: Module) -> list[Any]:
    """The outermost first."""
    found = (vars(own).get("_dense_config", vars(own).get("config")) for own in root.modules())
    return [config for config in found if isinstance(config, PretrainedConfig)]


def has_packed_part(root: Module) -> bool:
    """Whether it, or a model within it, was loaded packed or has been quantized."""
    return any(isinstance(vars(module).get("hf_quantizer"), Saver) for module in root.modules())


def _has_packed_layers(model: Module) -> bool:
    return any(isinstance(module, Holder) for module in model.modules())


@contextlib.contextmanager
def swapping_layers(root: Module) -> Iterator[None]:
    """transformers ties parameters by name, and would fail on those that are gone."""
    models = [own for own in _models_in(root) if hasattr(own, "all_tied_weights_keys")]
    own_ties = [model.get_expanded_tied_weights_keys() for model in models]
    yield
    for model, ties in zip(models, own_ties, strict=True):
        names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        names |= {name for name, _ in model.named_buffers(remove_duplicate=False)}
        everyones = model.all_tied_weights_keys
        if not names >= {*everyones, *everyones.values(), *ties, *ties.values()}:
            vars(model).setdefault("_dense_ties", (model._tied_weights_keys, everyones))
            model._tied_weights_keys, model.all_tied_weights_keys = (
                {target: source for target, source in pairs.items() if names >= {target, source}}
                for pairs in (ties, everyones)
            )
    for model in filter(_has_packed_layers, _models_in(root)):
        if not isinstance(getattr(model, "hf_quantizer", None), Saver):
            model.hf_quantizer = Saver(SavedConfig())
    # If `root` may be a part of a model, that one will save no markers. Without a method in its
    # config, transformers refuses it.
    is_whole = any(model.base_model is not model for model in _models_in(root))
    for config in _configs_in(root)[:1] if _has_packed_layers(root) else ():
        config.quantization_config = {"quant_method": METHOD} if is_whole else dict(UNMARKED)


def forget_packing(root: Module) -> None:
    for model in _models_in(root):
        if ties := vars(model).pop("_dense_ties", None):
            model._tied_weights_keys, model.all_tied_weights_keys = ties
        if isinstance(getattr(model, "hf_quantizer", None), Saver):
            for name in ("hf_quantizer", "quantization_method", "_weight_conversions"):
                vars(model).pop(name, None)
            model.is_quantized = False
    for config in _configs_in(root) if _models_in(root) else ():  # other parts may be packed
        stated = getattr(config, "quantization_config", None)
        if stated and dict(stated) in (UNMARKED, {"quant_method": METHOD}):
            del config.quantization_config
