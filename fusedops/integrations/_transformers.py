"""transformers' `from_pretrained`, for models, configs and tokenizers, on our reader.

Its quantizer hook swaps the layers. That hook cannot hand over a config, a tokenizer or a state
dict, so the host's functions for those are wrapped.
"""

from __future__ import annotations

import contextvars
import copy
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import (
    AutoTokenizer,
    BitsAndBytesConfig,
    GgufConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
    modeling_utils,
)
from transformers.utils import cached_file

from fusedops._runtime.hooks import Hook, wrapping
from fusedops.checkpoints import _locating, _safetensors
from fusedops.checkpoints._contents import Contents
from fusedops.checkpoints._gguf import architectures, tokenizer
from fusedops.checkpoints._limits import check_counts
from fusedops.nn._pretrained import SAVED
from fusedops.nn._recipe import METHOD

from ._loader import Loader, looks_packed
from ._whole_model import config_of

_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    "token",
)
# Of the Auto classes and of pipelines, which a tokenizer would store.
_NOT_FOR_TOKENIZERS = (
    *("gguf_file", "use_fast", "trust_remote_code", "code_revision", "config", "tokenizer_type"),
    *("dtype", "torch_dtype", "device_map", "quantization_config"),
)


class _Request(NamedTuple):
    """A call of `from_pretrained`."""

    name: Any
    options: dict[str, Any]
    keeps_packed: bool = False

    def fetch(self, file: str, is_needed: bool = True) -> str | None:
        hub = {key: self.options[key] for key in _HUB_OPTIONS if self.options.get(key) is not None}
        for error in ("missing_entries", "connection_errors", "gated_repo"):
            hub[f"_raise_exceptions_for_{error}"] = is_needed
        return cached_file(self.name, file, **hub)

    def fetch_gguf(self) -> Path:
        """With all other parts, if it is split."""
        name = str(self.options["gguf_file"])
        for local in (self.name, name):
            if local is not None and os.path.isfile(local):
                return Path(local)
        named = self.fetch(name)
        if not os.path.isdir(self.name):
            for part in _locating.part_names(Path(name)):
                self.fetch(str(part))
        return Path(str(named))

    def read_gguf(self) -> Contents:
        return _locating.read(self.fetch_gguf()).whole()

    def fetch_side_files(self) -> bool:
        """Those in which older writers keep their settings. False if there is none."""
        if self.name is None or os.path.isfile(self.name):
            return False
        found = [self.fetch(name, is_needed=False) for name in _safetensors.SIDE_FILES]
        return any(found)


_request: contextvars.ContextVar[_Request] = contextvars.ContextVar("request")


def _config_dict(theirs: Any, cls: Any, pretrained_model_name_or_path: Any, **options: Any) -> Any:
    request = _Request(pretrained_model_name_or_path, options)
    if not options.get("gguf_file"):
        config, unused = theirs(cls, request.name, **options)
        if _safetensors.stated_in(config):
            check_counts(Path(request.name, "config.json"), config)
        return config, unused
    consumed = (*_HUB_OPTIONS, "trust_remote_code", "_from_auto", "_from_pipeline", "_commit_hash")
    unused = {key: value for key, value in options.items() if key not in consumed}
    return config_of(architectures.Model(request.read_gguf())), unused


def _tokenizer(
    theirs: Any, cls: Any, pretrained_model_name_or_path: Any, *inputs: Any, **options: Any
) -> Any:
    request = _Request(pretrained_model_name_or_path, options)
    if not options.get("gguf_file"):
        return theirs(cls, request.name, *inputs, **options)
    left_out = (*_HUB_OPTIONS, *_NOT_FOR_TOKENIZERS)
    given = {key: value for key, value in options.items() if key not in left_out and key[0] != "_"}
    stored = tokenizer.tokenizer_arguments(request.read_gguf())
    return PreTrainedTokenizerFast(**stored | {"name_or_path": str(request.name)} | given)


def _model(
    keeps_packed: Callable[[], bool],
    theirs: Any,
    cls: Any,
    pretrained_model_name_or_path: Any,
    *inputs: Any,
    **options: Any,
) -> Any:
    request = _Request(pretrained_model_name_or_path, options, keeps_packed())
    if options.get("gguf_file"):
        request.fetch_gguf()
    token, has_gradients = _request.set(request), torch.is_grad_enabled()
    try:  # in inference mode, ops are not taken apart into those that Rows knows
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
            return theirs(cls, request.name, *inputs, **options)
    finally:
        _request.reset(token)


def _method_of(stated: dict[str, Any]) -> str:
    return METHOD if stated == SAVED else _safetensors.method_named_in(stated)


def _asks_for_dense(asked: Any, method: str) -> bool:
    """A host's config class carries options for loading. Its other fields are the checkpoint's."""
    if asked is None or isinstance(asked, BitsAndBytesConfig):  # often passed by habit
        return False
    fields = asked if isinstance(asked, dict) else vars(asked)
    if (named := _safetensors.method_named_in(fields)) not in (method, "auto-round"):
        raise ValueError(f"quantization_config is for {named}, but the checkpoint is {method}")
    return bool(fields.get("dequantize")) or fields.get("run_compressed") is False


def _stays_quantized(choose: Callable[..., Any], config: Any, asked: Any, method: str) -> bool:
    """Whether the host would run the checkpoint on another library's kernels."""
    if method in ("fp8", "mxfp4") and not torch.accelerator.is_available():
        return False  # its kernels for these are made for GPUs
    try:
        quantizer, *_ = choose(copy.deepcopy(config), copy.deepcopy(asked))
    except (ImportError, RuntimeError, ValueError):  # that library is missing, or needs a GPU
        return False
    return bool(quantizer) and not getattr(quantizer.quantization_config, "dequantize", False)


def _without_quantization(config: Any) -> Any:
    for owner in (config, config.get_text_config(decoder=True)):
        for key in _safetensors.CONFIG_KEYS:
            vars(owner).pop(key, None)
    return config


def _choose(
    theirs: Any,
    config: Any,
    quantization_config: Any,
    device_map: Any,
    *rest: Any,
    **options: Any,
) -> Any:
    """A Loader for the checkpoints that we read, else the host's choice."""

    def host(config: Any = config, asked: Any = quantization_config) -> Any:
        return theirs(config, asked, device_map, *rest, **options)

    asked, request = quantization_config, _request.get(_Request(None, {}))
    packed, text_config = request.keeps_packed, vars(config.get_text_config(decoder=True))
    stated = _safetensors.stated_in(vars(config) | {"text_config": text_config})
    recipe = asked.get("quantize") if isinstance(asked, dict) and packed else None
    method = _method_of(stated) if isinstance(stated, dict) else ""
    if options.get("gguf_file"):
        method, is_ours = "gguf", recipe or asked is None or isinstance(asked, GgufConfig)
    elif method in _safetensors.METHODS:
        is_ours = packed or (request.name and not _stays_quantized(host, config, asked, method))
    else:
        is_ours = not stated and (recipe or (asked is None and request.fetch_side_files()))
    if not is_ours:
        return host()
    if method == "gptq":
        request.fetch_side_files()
    if not recipe and _asks_for_dense(asked, method):
        packed = False
    device_map = copy.copy(device_map)  # the loader may change it
    loader = Loader(stated, recipe, packed, device_map, request.options, config)
    return loader, _without_quantization(config), device_map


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
    if isinstance(loader, Loader) and loader.has_state:
        return loader.load(theirs, model, load_config)
    if loader is not None or state_dict is not None or not looks_packed(model, checkpoint_files):
        return theirs(model, state_dict, checkpoint_files, load_config, *rest, **options)
    # The tensors describe themselves, or the config names a method that the host passed over.
    _, asked, packed = _request.get(_Request(None, {}))
    stated = _safetensors.stated_in(vars(model.config))
    loader = Loader(stated, None, packed, None, asked, model.config)
    loader.preprocess_model(model, load_config.dtype, checkpoint_files=checkpoint_files)
    loader.update_weight_conversions(load_config.weight_mapping)
    result = loader.load(theirs, model, load_config)
    loader.postprocess_model(model)
    return result


def hooks(keeps_packed: Callable[[], bool]) -> list[Hook]:
    return [
        wrapping(PreTrainedModel, "from_pretrained", functools.partial(_model, keeps_packed)),
        wrapping(PretrainedConfig, "get_config_dict", _config_dict),
        wrapping(AutoTokenizer, "from_pretrained", _tokenizer),
        wrapping(PreTrainedTokenizerBase, "from_pretrained", _tokenizer),
        wrapping(modeling_utils, "get_hf_quantizer", _choose),
        wrapping(PreTrainedModel, "_load_pretrained_model", _load),
    ]
