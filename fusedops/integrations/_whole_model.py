"""The model that a checkpoint stands for, built without its weights."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fusedops.checkpoints._contents import CheckpointError, Contents
from fusedops.checkpoints._gguf import architectures, tokenizer
from fusedops.checkpoints._safetensors import CONFIG_KEYS

from ._arranging import Arranged


def _causal_class_of(model_type: str) -> str | None:
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)


@contextlib.contextmanager
def _blaming(file: Path) -> Iterator[None]:
    """A config's validators and a model's constructor raise errors of any kind."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())
        raise CheckpointError(f"{file}: transformers refuses its settings: {cause}") from error


def _blank_model(config: Any) -> Any:
    """None unless transformers has the class that the config names."""
    name, *_ = config.architectures or [_causal_class_of(config.model_type)]
    kind: Any = getattr(transformers, str(name), None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        return None
    with torch.device("meta"):
        return kind._from_config(config)


def check(contents: Contents, config_file: Path) -> bool:
    """Raises if the checkpoint does not fill its model. False if that model is not known."""
    model_type = str(contents.config["model_type"])
    if model_type not in transformers.CONFIG_MAPPING:
        return False
    with _blaming(contents.path.with_name("config.json")):
        model = _blank_model(transformers.CONFIG_MAPPING[model_type].from_json_file(config_file))
    if model is not None:
        Arranged(contents, model, get_model_conversion_mapping(model))
    return model is not None


def config_of(gguf: architectures.Model) -> dict[str, Any]:
    """With the class that a file holds."""
    model_type = gguf.config["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise ImportError(f"transformers {transformers.__version__} has no {model_type}")
    kinds = {"t5": "ForConditionalGeneration", "t5encoder": "EncoderModel"}
    kind = kinds.get(gguf.architecture)
    name = model_type.upper() + kind if kind else _causal_class_of(model_type)
    return gguf.config | {"architectures": [name]}


def blank_for(contents: Contents) -> tuple[Any, Arranged]:
    """On the meta device, with the checkpoint's tensors under its names."""
    is_gguf = contents.kind == "GGUF"
    settings = config_of(architectures.Model(contents)) if is_gguf else contents.config
    file, model = contents.path if is_gguf else contents.path.with_name("config.json"), None
    if (model_type := str(settings.get("model_type"))) in transformers.CONFIG_MAPPING:
        kept = {key: value for key, value in settings.items() if key not in CONFIG_KEYS}
        with _blaming(file):
            model = _blank_model(
                transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(kept))
            )
    if model is None:
        raise CheckpointError(f"{file}: it names no model that transformers has")
    return model, Arranged(contents, model, [] if is_gguf else get_model_conversion_mapping(model))


def from_gguf(contents: Contents, dtype: torch.dtype, folder: Path) -> dict[str, Tensor]:
    """Writes the configs and the tokenizer, and returns the tensors."""
    model, arranged = blank_for(contents)
    gguf: Any = arranged.gguf
    model.config.dtype = dtype
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.suppress_tokens = gguf.suppressed or None
        model.generation_config.save_pretrained(folder)
    arguments = tokenizer.tokenizer_arguments(contents)
    transformers.PreTrainedTokenizerFast(**arguments).save_pretrained(folder)
    return {name: tensor for name, tensor in arranged.tensors.items() if name not in arranged.ties}
