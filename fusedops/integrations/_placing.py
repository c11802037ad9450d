"""Gives a model on the meta device the layers and the state dict of a packed checkpoint."""

from __future__ import annotations

import copy
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from fusedops.checkpoints._contents import CheckpointError, Contents
from fusedops.checkpoints._gguf_header import open_header
from fusedops.checkpoints._rows import Rows, as_dense_checkpoint
from fusedops.nn import _mixture, _pretrained, _twins
from fusedops.nn._convert import carry_out
from fusedops.nn._holder import Holder
from fusedops.nn._plan import Plan, listed
from fusedops.nn._recipe import Recipe

from . import _gguf_names


class _KeepingDtypes(_pretrained.Saver):
    def get_new_dtype(self, *_: Any) -> None:
        return None


class Arranged:
    """`tensors` has a checkpoint's values under the names, and in the shapes, of a dense model.

    If it is lazy, dense matrices too are rearranged only when their values are asked for.
    """

    def __init__(
        self, contents: Contents, model: Any, conversions: list[Any], is_lazy: bool = False
    ) -> None:
        self._contents, self._model = contents, model
        self._file = next(iter(contents.files.values()), Path())
        tensors, self.sources = as_dense_checkpoint(contents, is_lazy)
        if contents.kind == "GGUF":
            architecture = open_header(self._file).get_field("general.architecture").contents()
            tensors, conversions = _gguf_names.renamed(tensors, architecture, model, conversions)

        # transformers' own loader does the renaming and converting, into a copy of the model.
        twin, keeper = copy.deepcopy(model), _KeepingDtypes(_pretrained.SavedConfig())
        settings = LoadStateDictConfig(weight_mapping=conversions, hf_quantizer=keeper)
        report, *_ = convert_and_load_state_dict_in_model(twin, tensors, settings)
        for name, error in report.conversion_errors.items():
            raise CheckpointError(f"{self._file}: {name}: transformers cannot convert it: {error}")
        loaded = twin.state_dict(keep_vars=True)
        self.tensors = {
            name: own.detach() for name, own in loaded.items() if name not in report.missing_keys
        }
        self.unexpected: set[str] = report.unexpected_keys
        for name, shape, _ in report.mismatched_keys:
            self.tensors[name] = torch.empty((), device="cpu").expand(shape)
        for name, blank in model.state_dict().items():
            if (shape := self.tensors.get(name, blank).shape) != blank.shape:
                cause = f"its shape is {[*shape]}, but the config needs {[*blank.shape]}"
                raise self._error(name, cause)
        self.ties = self._tie()
        self._check_missing(report.missing_keys - self.tensors.keys())

    def _error(self, name: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self._contents.files.get(name, self._file)}: {name}: {cause}")

    def _is_in_base(self, name: str) -> bool:
        """A head may be new, for fine-tuning."""
        model = self._model
        is_inside = model.base_model is model or name.startswith(model.base_model_prefix + ".")
        return is_inside and "pooler" not in name

    def _tie(self) -> dict[str, str]:
        """By each name that the file lacks, the one that it is tied to."""
        groups: dict[str, list[str]] = {}
        for target, source in self._model.all_tied_weights_keys.items():
            groups.setdefault(source, [source]).append(target)
        ties = {}
        for names in groups.values():
            stored = [name for name in names if name in self.tensors]
            for name in names if stored else ():
                if name != stored[0] and (
                    name not in stored or _are_same(self.tensors[name], self.tensors[stored[0]])
                ):
                    ties[name], self.tensors[name] = stored[0], self.tensors[stored[0]]
        return ties

    def _check_missing(self, names: set[str]) -> None:
        optional = getattr(self._model, "_keys_to_ignore_on_load_missing", None) or ()
        for name in sorted(names & dict(self._model.named_parameters()).keys()):
            sibling = self.tensors.get(name.removesuffix("bias") + "weight")
            is_needed = self._is_in_base(name) or (isinstance(sibling, Rows) and sibling.is_packed)
            if is_needed and not any(re.search(own, name) for own in optional):
                raise self._error(name, "the config needs it, but the checkpoint lacks it")


def _are_same(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, Rows) and isinstance(second, Rows):
        return first.numbers.equal(second.numbers)
    return False


def _pack_experts(module: Any, stacks: dict[str, Any]) -> bool:
    turned = {name: own.mT if module.is_transposed else own for name, own in stacks.items()}
    parts = {name: own.packed() if isinstance(own, Rows) else [] for name, own in turned.items()}
    if all(parts.values()):
        _mixture.pack(module, parts)
    return all(parts.values())


def keep_packed(model: Any, arranged: Arranged) -> None:
    """Swaps each layer whose weight is packed, and takes that out of `arranged`."""
    tensors, twins = arranged.tensors, dict[int, Holder]()
    with _pretrained.swapping_layers(model):
        for path, module in [*model.named_modules(remove_duplicate=False)]:
            names = {own: f"{path}.{own}" for own in _mixture.stack_names(module)}
            rows = tensors.get(f"{path}.weight")
            if names and tensors.keys() >= {*names.values()}:
                if _pack_experts(module, {own: tensors[name] for own, name in names.items()}):
                    for name in names.values():
                        del tensors[name]
            elif isinstance(rows, Rows) and _twins.has_twin(module):
                parts = (rows.mT if _twins.is_transposed(type(module)) else rows).packed()  # type: ignore[attr-defined]
                if len(parts) == 1:
                    twin = _twins.quantized_twin(module, parts[0])
                    twin._share_weight(twins.setdefault(id(rows), twin))
                    model.set_submodule(path, twin)
                    del tensors[f"{path}.weight"]


def quantize(model: Any, arranged: Arranged, settings: dict[str, Any]) -> None:
    """Packs a dense checkpoint a layer at a time, straight from its mapped files."""
    tensors, blanks = arranged.tensors, model.state_dict()
    recipe = Recipe(*(settings[key] for key in ("format", "group_size", "symmetric", "nested")))
    plan = Plan(model, settings["skip"], settings["experts"], settings["embeddings"], arranged.ties)
    is_new = {name.rpartition(".")[0] for name in blanks.keys() - tensors.keys()}
    plan.groups = [paths for paths in plan.groups if paths[0] not in is_new]

    def weight_of(name: str) -> Tensor:
        own, dtype = tensors[name], blanks[name].dtype
        return own.dense(dtype) if isinstance(own, Rows) else own.to(dtype)

    carry_out(model, plan, recipe, weight_of)
    for name in tensors.keys() - model.state_dict().keys():
        del tensors[name]


def state_dict_for(model: Any, arranged: Arranged) -> dict[str, Tensor]:
    """What transformers is to load. The packed buffers move from the model into it."""
    state, blanks = {}, model.state_dict()
    for name, tensor in arranged.tensors.items():
        if (
            name in model.all_tied_weights_keys
            and name in arranged.ties
            and arranged.ties[name] in blanks
        ):
            continue
        state[name] = (
            tensor.dense(blanks[name].dtype).contiguous() if isinstance(tensor, Rows) else tensor
        )
    for path, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, Holder):
            state |= {f"{path}.{key}": own for key, own in layer._packed_state().items()}
    for layer in model.modules():
        if isinstance(layer, Holder):
            layer.to("meta")
    if decoded := [source.name for source in arranged.sources if source.was_decoded]:
        warnings.warn(
            f"fusedops: {listed(sorted(decoded))} had to be dequantized, because the model uses "
            "them in another way than a linear layer, an embedding or a stack of experts does",
            stacklevel=2,
        )
    return state | {name: torch.empty(0) for name in arranged.unexpected}
