"""transformers' `from_pretrained`, with weights that stay packed.

Its quantizer hook swaps the layers. The hook cannot hand over a state dict or ask for buffers to be
offloaded, so the host's functions for those are wrapped.
"""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import (
    BitsAndBytesConfig,
    PreTrainedModel,
    configuration_utils,
    modeling_gguf_pytorch_utils,
    modeling_utils,
)
from transformers.quantizers import auto

from fusedops._runtime.paths import quickest_dtype
from fusedops.checkpoints import _gguf_header, _locating, _safetensors
from fusedops.checkpoints._contents import CheckpointError, Contents, needed
from fusedops.nn._holder import Holder
from fusedops.nn._pretrained import METHOD, UNMARKED, SavedConfig, Saver

from . import _placing
from ._patching import Applied, release_of, replacing, swapping, version_of


class PackedConfig(SavedConfig):
    """In place of the class that transformers has for a checkpoint's method."""

    def __init__(self, **stated: Any) -> None:
        super().__init__()
        self.stated = stated


def _read(files: list[str], config: dict[str, Any] | None) -> Contents:
    first = Path(files[0])
    if first.suffix in (".bin", ".pt", ".pth"):
        raise CheckpointError(f"{first}: pickles are not read; use its safetensors files")
    if first.suffix != ".safetensors":
        return _locating.read(first)
    shards = [_locating.existing(Path(file)) for file in files if file.endswith(".safetensors")]
    with torch.device("cpu"):  # the model is being built on the meta device
        return _safetensors.read(shards, first.parent, config=config)


class Loader(Saver):
    _model: Any = None
    _contents: Contents | None = None
    _state: dict[str, Tensor] | None = None
    _packed: frozenset[int] = frozenset()  # the ids of the state's packed tensors

    def __init__(self, quantization_config: Any, pre_quantized: bool = True) -> None:
        super().__init__(SavedConfig(), pre_quantized=True)
        self._stated = getattr(quantization_config, "stated", None)
        self._was_quantized = pre_quantized
        self._recipe = (self._stated or {}).get("quantize") if not pre_quantized else None

    def get_state_dict(self, gguf_file: str, model: Any) -> dict[str, Tensor]:
        return {}

    def update_dtype(self, dtype: torch.dtype | None) -> torch.dtype:
        return dtype or torch.get_default_dtype()

    def get_new_dtype(self, converter: Any, tensor: Any, dtype: Any) -> torch.dtype | None:
        return (
            None if id(tensor) in self._packed else super().get_new_dtype(converter, tensor, dtype)
        )

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if not options.get("checkpoint_files"):
            raise ValueError("fusedops loads packed weights from files, and not from a state_dict")
        config = {"quantization_config": self._stated, "model_type": model.config.model_type}
        self._contents = _read(options["checkpoint_files"], self._stated and config).whole()
        self._model = model

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """The first hook that knows the model's conversions. The device map is made after it."""
        if self._contents is None:
            return conversions
        model, self._model = self._model, None
        contents, self._contents = self._contents, None
        arranged = _placing.Arranged(contents, model, conversions, is_lazy=bool(self._recipe))
        if not self._was_quantized and not self._recipe and not arranged.sources:
            raise ValueError(
                "the checkpoint is dense, so quantization_config must come from "
                "fusedops.integrations.quantization_config"
            )
        _placing.keep_packed(model, arranged)
        if self._recipe:
            _placing.quantize(model, arranged, self._recipe)
        self._ties, self._state = arranged.ties, _placing.state_dict_for(model, arranged)
        layers = {
            path
            for path, own in model.named_modules(remove_duplicate=False)
            if isinstance(own, Holder)
        }
        keys = (key for key in self._state if key.rpartition(".")[0] in layers)
        self._packed = frozenset(id(self._state[key]) for key in keys if ".weight_" in key)
        return []

    def load(self, theirs: Any, model: Any, settings: Any) -> Any:
        state, self._state = self._state, None
        if settings.sharded_metadata:
            index = Path(settings.pretrained_model_name_or_path, "model.safetensors.index.json")
            _locating.shards_named_in(index, settings.sharded_metadata["weight_map"])
        ours = {"hf_quantizer": self, "weight_mapping": [], "sharded_metadata": None}
        result = theirs(
            model, state, None, dataclasses.replace(settings, **ours, offload_buffers=True)
        )
        for names in self._ties.items():
            layer, other = (model.get_submodule(name.rpartition(".")[0]) for name in names)
            are_packed = isinstance(layer, Holder) and isinstance(other, Holder)
            if are_packed and layer.packed_weight.device == other.packed_weight.device:
                layer._share_weight(other)
        self._packed, model.hf_quantizer = frozenset(), self
        return result


def _choose(theirs: Any, config: Any, quantization_config: Any, *rest: Any, **options: Any) -> Any:
    """Names the method as the host's table does, for the configs that it would stumble over."""
    for owner in (config, config.get_text_config(decoder=True)):
        if isinstance(stated := getattr(owner, "quantization_config", None), dict):
            implied = METHOD if stated == UNMARKED else "modelopt" if "quant_algo" in stated else ""
            method = str(stated.get("quant_method") or implied).lower()
            if method in _safetensors.METHODS:
                owner.quantization_config = stated | {"quant_method": method}
                if isinstance(quantization_config, dict) and "quantize" in quantization_config:
                    raise ValueError(
                        f"quantization_config is for a dense checkpoint, but this one is {method}"
                    )
                # Scripts pass the one that they would quantize a dense model with.
                if isinstance(quantization_config, BitsAndBytesConfig):
                    quantization_config = None
    return theirs(config, quantization_config, *rest, **options)


def _gguf_quantizer(theirs: Any, config: Any, **options: Any) -> Any:
    return (theirs if getattr(config, "dequantize", False) else _GgufLoader)(config, **options)


class _GgufLoader(Loader):
    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._was_quantized = True
        self.quantization_config = quantization_config  # the host checks its method first

    def read_header(self, gguf_file: str) -> None:
        self.quantization_config = SavedConfig()

    def update_device_map(self, device_map: Any) -> Any:
        self._device = _main_device(device_map)
        return device_map

    def update_dtype(self, dtype: torch.dtype | None) -> torch.dtype:
        """None means that the user gave none, since a GGUF file states none."""
        return dtype or quickest_dtype(self._device)


def _main_device(device_map: Any) -> torch.device:
    if isinstance(device_map, str):  # "auto" or one of its kin
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    places = [torch.device(place) for place in (device_map or {}).values() if place != "disk"]
    return next((place for place in places if place.type != "cpu"), torch.device("cpu"))


def _looks_packed(model: Any, files: list[str] | None) -> bool:
    usual = {key.rpartition(".")[2] for key in model.state_dict()}
    try:
        shards = [safe_open(file, "pt") for file in files or () if file.endswith(".safetensors")]
    except (OSError, SafetensorError):
        return False  # the host will say so
    keys = (key for shard in shards for key in shard.keys())  # noqa: SIM118
    return any(
        key.endswith(_safetensors.TELLTALES) and key.rpartition(".")[2] not in usual for key in keys
    )


def _load(
    theirs: Any,
    model: Any,
    state_dict: Any,
    checkpoint_files: Any,
    load_config: Any,
    *rest: Any,
    **options: Any,
) -> Any:
    loader = load_config.hf_quantizer
    if loader is None and state_dict is None and _looks_packed(model, checkpoint_files):
        # Its settings are in another file, or name a method that the host passed over.
        loader = Loader(None)
        loader.preprocess_model(model, checkpoint_files=checkpoint_files)
        loader.update_weight_conversions(load_config.weight_mapping)
    if not isinstance(loader, Loader) or loader._state is None:
        return theirs(model, state_dict, checkpoint_files, load_config, *rest, **options)
    if load_config.device_mesh is not None:
        raise ValueError("distributed_config cannot shard packed layers: use parallelize_module")
    return loader.load(theirs, model, load_config)


def _dispatch(
    theirs: Any,
    model: Any,
    hf_quantizer: Any,
    device_map: Any,
    offload_folder: Any,
    offload_index: Any,
    offload_buffers: bool,
) -> Any:
    is_ours = isinstance(getattr(model, "hf_quantizer", None), Loader)
    return theirs(
        model, hf_quantizer, device_map, offload_folder, offload_index, offload_buffers or is_ours
    )


def _gguf_config(
    theirs: Any, gguf_checkpoint_path: str, return_tensors: bool = False, *rest: Any, **options: Any
) -> Any:
    """The host reads a header slowly, and sees only the first part of a split file."""
    if return_tensors:
        return theirs(gguf_checkpoint_path, return_tensors, *rest, **options)
    files = _locating.read(gguf_checkpoint_path).whole().files
    with swapping(needed("gguf"), "GGUFReader", _gguf_header.quick_reader()):
        parsed = theirs(gguf_checkpoint_path, return_tensors, *rest, **options)
    if files.get("output.weight") not in (None, Path(gguf_checkpoint_path)):
        parsed["config"]["tie_word_embeddings"] = False
    return parsed


def prepare() -> list[Applied]:
    if release_of(version_of("transformers")) < [5, 17]:
        raise ValueError("it loads in another way")
    configs, quantizers = auto.AUTO_QUANTIZATION_CONFIG_MAPPING, auto.AUTO_QUANTIZER_MAPPING
    methods = [*_safetensors.METHODS, "bitsandbytes_4bit", "bitsandbytes_8bit"]
    return [
        *(Applied(configs, method, configs.get(method), PackedConfig) for method in methods),
        Applied(quantizers, METHOD, None, Loader),
        Applied(
            quantizers,
            "gguf",
            quantizers["gguf"],
            functools.partial(_gguf_quantizer, quantizers["gguf"]),
        ),
        replacing(PreTrainedModel, "_load_pretrained_model", _load),
        replacing(modeling_utils, "get_hf_quantizer", _choose),
        replacing(modeling_utils, "accelerate_dispatch", _dispatch),
        *(
            replacing(module, "load_gguf_checkpoint", _gguf_config)
            for module in (modeling_gguf_pytorch_utils, configuration_utils)
            if "load_gguf_checkpoint" in vars(module)
        ),
    ]
