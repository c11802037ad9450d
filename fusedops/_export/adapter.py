"""A PEFT adapter, merged into one weight at a time by PEFT's own code."""

from __future__ import annotations

import copy
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fusedops.checkpoints._contents import CheckpointError, needed

_FILE = "adapter_model.safetensors"
# What PEFT's wrappers add to a parameter's name.
_WRAPPING = re.compile(
    r"^base_model\.model\.|(base_layer|token_adapter|modules_to_save\.default)\."
)


def _plain(name: str) -> str:
    return _WRAPPING.sub("", name)


def _stored_vocabulary(file: Path, model: Any) -> int | None:
    """The rows of the embedding or the head, if the adapter has a copy of either."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    names = [f"{path}.weight" for path, module in model.named_modules() if module in ends]
    with needed("safetensors").safe_open(file, "pt") as opened:
        keys = [key for key in [*opened.keys()] if _plain(key) in names]
        return opened.get_slice(keys[0]).get_shape()[0] if keys else None


def _hollow(model: Any) -> Any:
    """A copy whose weights take no memory. PEFT would move an adapter to the meta device."""
    hollow = copy.deepcopy(model)
    for module in hollow.modules():
        for name, blank in [*module.named_parameters(recurse=False)]:
            setattr(module, name, Parameter(torch.ones(()).expand(blank.shape)))
    return hollow


def _tuned(blank: Any, folder: Path) -> Any:
    peft = needed("peft")
    config = peft.PeftConfig.from_pretrained(folder)
    # Other ways to start an adapter change the model's weights, or add layers.
    start = getattr(config, "init_lora_weights", True)
    if config.peft_type != "LORA" or start not in (True, False, "gaussian", "eva", "orthogonal"):
        raise ValueError("only a LoRA on the unchanged weights can be merged")
    if config.layer_replication or config.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise ValueError("it adds layers to the model")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT warns of tied layers, which Merged deals with
        tuned = peft.get_peft_model(blank, config, low_cpu_mem_usage=True)
        report = tuned.load_adapter(folder, "default", torch_device="cpu", low_cpu_mem_usage=True)
    if strays := [*report.unexpected_keys, *report.missing_keys]:
        raise ValueError(f"it is for another model: see {strays[0]}")
    return tuned


class Adapter:
    """`model` is on the meta device. If the adapter added tokens, it is resized."""

    def __init__(self, folder: Path, model: Any) -> None:
        self.folder = folder
        for name in ("adapter_config.json", _FILE):
            if not (folder / name).is_file():
                raise CheckpointError(f"{folder / name}: there is no such file")
        try:
            if rows := _stored_vocabulary(folder / _FILE, model):
                model.resize_token_embeddings(rows, mean_resizing=False)
            self._find_changes(_tuned(_hollow(model), folder), {*model.state_dict()})
        except Exception as error:  # PEFT and safetensors raise errors of any kind
            raise CheckpointError(f"{folder}: {' '.join(str(error).split())}") from error

    def _find_changes(self, tuned: Any, names: set[str]) -> None:
        self._copies = {
            _plain(name): value.detach()
            for name, value in tuned.named_parameters(remove_duplicate=False)
            if _plain(name) in names and not value.is_meta and any(value.stride())
        }
        self._layers: dict[str, list[Any]] = {}
        for path, module in tuned.named_modules():
            if isinstance(module, needed("peft.tuners.tuners_utils").BaseTunerLayer):
                leaf = getattr(module, "parameter_name", "weight")
                self._layers.setdefault(_plain(f"{path}.{leaf}"), []).append(module)
                if any(getattr(module, "lora_bias", {}).values()):
                    raise ValueError("lora_bias cannot be merged")
        self.names = self._copies.keys() | self._layers.keys()

    def replaces(self, name: str) -> bool:
        return name in self._copies

    @torch.no_grad()
    def merged(self, name: str, weight: Tensor | None) -> Tensor:
        """In float32. It may write to `weight`, which it needs unless it `replaces` that."""
        values: Any = (
            self._copies[name].to(torch.float32, copy=True) if self.replaces(name) else weight
        )
        for layer in self._layers.get(name, ()):
            base, leaf = layer.get_base_layer(), name.rpartition(".")[2]
            blank, base._parameters[leaf] = getattr(base, leaf), Parameter(values.float(), False)
            layer.merge()
            values, base._parameters[leaf] = getattr(base, leaf).data, blank
            layer.merged_adapters.clear()
        if not values.isfinite().all():
            raise CheckpointError(f"{self.folder}: {name}: the merged weight is not finite")
        return values

    def added_tokens(self) -> dict[int, Any]:
        """By id, those of a tokenizer that was saved beside it."""
        if not (self.folder / "tokenizer_config.json").is_file():
            return {}
        return (
            needed("transformers").AutoTokenizer.from_pretrained(self.folder).added_tokens_decoder
        )
