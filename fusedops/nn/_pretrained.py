"""Tells a transformers model that it is packed, and saves it."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers import PretrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fusedops._parameter.sharding import gathered, local_packing
from fusedops._parameter.tensor import PackedTensor
from fusedops._runtime.hooks import wrapping

from . import _migration, _mixture
from ._convert import dequantize_model
from ._holder import Holder, showing_parameters
from ._recipe import METHOD
from ._settings import as_json

# What a saved config says. transformers refuses one without a method, but would pass over a method
# that it does not know, and fill the layers at random.
SAVED = {"needs": 'fusedops.integrations.enable("transformers", packed=True)'}


class SavedConfig(QuantizationConfigMixin):
    def __init__(self) -> None:
        self.quant_method = METHOD

    def to_dict(self) -> dict[str, Any]:
        return dict(SAVED)


def _saved_state(model: Any) -> dict[str, Tensor]:
    """Whole tensors. A tied layer has JSON under its weight's name, which names the other."""
    for module in [*model.modules()]:
        _mixture.upgrade(module)
    state, owners = model.state_dict(), dict[Any, str]()
    for name, weight in model.named_parameters(remove_duplicate=False):
        module = model.get_submodule(path := name.rpartition(".")[0])
        if not local_packing(weight) or name != f"{path}.weight":
            continue
        # Offloading gives tied layers a blank each.
        shared = model.all_tied_weights_keys.get(name, name) if weight.is_meta else id(weight)
        owner = (
            owners.setdefault(shared, name) if isinstance(module, Holder) else owners.get(shared)
        )
        if owner not in (name, None):
            state[name] = as_json({"same_as": owner})
            for key in module._packed_state() if isinstance(module, Holder) else ():
                del state[f"{path}.{key}"]
    for name, tensor in state.items():
        tensor = gathered(tensor)
        state[name] = tensor.decoded() if isinstance(tensor, PackedTensor) else tensor
    return state


class Saver(HfQuantizer):
    is_trainable = is_compileable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        model._weight_conversions = []  # they are for dense tensors
        state = _saved_state(model)
        model.config.quantization_config = SavedConfig()
        if not any(map(local_packing, model.parameters())):  # as after merging
            del model.config.quantization_config
        return state, {}

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        return dequantize_model(model.to(dtype) if dtype else model)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        pass

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        return model


def _models_in(root: Module) -> dict[str, Any]:
    modules = root.named_modules()
    return {path: module for path, module in modules if isinstance(module, PreTrainedModel)}


def _configs_in(root: Module) -> list[Any]:
    """The outermost first."""
    found = (vars(each).get("_dense_config", vars(each).get("config")) for each in root.modules())
    return [config for config in found if isinstance(config, PretrainedConfig)]


def has_packed_part(root: Module) -> bool:
    """Whether it, or a model within it, was loaded packed or has been quantized."""
    return any(isinstance(vars(module).get("hf_quantizer"), Saver) for module in root.modules())


def note_packing(root: Module, paths: list[str]) -> None:
    """`root` may be a part of a model, which then knows of it only by its config."""
    for start, model in _models_in(root).items():
        if any(path.startswith(start and start + ".") for path in paths):
            if not isinstance(getattr(model, "hf_quantizer", None), Saver):
                model.hf_quantizer = Saver(SavedConfig())
            # PEFT's `prepare_model_for_kbit_training` looks for a flag that names a method. With
            # any but HQQ's, PEFT or Trainer would go on to call that method's library.
            model.is_quantized = model.hqq_quantized = True
    for config in _configs_in(root)[:1]:
        config.quantization_config = SavedConfig()


def forget_packing(root: Module) -> None:
    for model in _models_in(root).values():
        _migration.restore_ties(model)
        if isinstance(getattr(model, "hf_quantizer", None), Saver):
            for name in (
                "hf_quantizer",
                "quantization_method",
                "_weight_conversions",
                "hqq_quantized",
            ):
                vars(model).pop(name, None)
            model.is_quantized = False
    for config in _configs_in(root) if _models_in(root) else ():  # other parts may be packed
        stated = getattr(config, "quantization_config", None)
        if stated and dict(stated) in (SAVED, {"quant_method": METHOD}):
            del config.quantization_config


def _cast(theirs: Any, self: Any, *args: Any) -> Any:
    """transformers refuses these casts for any model that Trainer knows to be quantized."""
    is_packed = isinstance(getattr(self, "hf_quantizer", None), Saver)
    return (getattr(Module, theirs.__name__) if is_packed else theirs)(self, *args)


def _load_adapter(theirs: Any, *args: Any, **options: Any) -> Any:
    with showing_parameters():
        return theirs(*args, **options)


wrapping(PreTrainedModel, "half", _cast).install()
wrapping(PreTrainedModel, "float", _cast).install()
wrapping(PreTrainedModel, "load_adapter", _load_adapter).install()
