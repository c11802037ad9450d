"""A checkpoint's values under the names, and in the shapes, that a transformers model has."""

from __future__ import annotations

import copy
import re
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from fusedops.checkpoints._contents import Contents
from fusedops.checkpoints._gguf import architectures
from fusedops.checkpoints._rows import Rows, as_dense_checkpoint
from fusedops.nn import _pretrained


class _KeepingDtypes(_pretrained.Saver):
    def get_new_dtype(self, *_: Any) -> None:
        return None


class Arranged:
    """Raises unless the checkpoint fills the model, which is on the meta device.

    `tensors` has Rows for all matrices, so that they are read and rearranged only when their values
    are asked for.
    """

    def __init__(
        self, contents: Contents, model: Any, conversions: list[Any], may_mismatch: bool = False
    ) -> None:
        self.contents, self._model = contents, model
        self.gguf = architectures.Model(contents) if contents.kind == "GGUF" else None
        tensors, self.sources = as_dense_checkpoint(contents, is_lazy=True)
        if self.gguf:
            tensors, conversions = self.gguf.renamed(tensors), []

        # transformers' own loader does the renaming and converting, into a copy of the model.
        scratch, keeper = copy.deepcopy(model), _KeepingDtypes(_pretrained.SavedConfig())
        settings = LoadStateDictConfig(weight_mapping=conversions, hf_quantizer=keeper)
        report, *_ = convert_and_load_state_dict_in_model(scratch, tensors, settings)
        for name, error in report.conversion_errors.items():
            raise contents.error(name, f"transformers cannot convert it: {error}")
        loaded = scratch.state_dict(keep_vars=True)
        self.tensors = {
            name: tensor.detach()
            for name, tensor in loaded.items()
            if name not in report.missing_keys
        }
        self.unexpected: set[str] = report.unexpected_keys
        for name, shape, _ in report.mismatched_keys:
            self.tensors[name] = torch.empty((), device="cpu").expand(shape)
        missing = report.missing_keys - self.tensors.keys()
        for name, blank in model.state_dict().items():
            if (shape := self.tensors.get(name, blank).shape) != blank.shape:
                if not may_mismatch:
                    cause = f"its shape is {[*shape]}, but the config needs {[*blank.shape]}"
                    raise contents.error(name, cause)
                del self.tensors[name]  # so that the host makes it anew
        self.ties = self._tie()
        self._check_missing(missing - self.tensors.keys())
        if self.gguf:
            self._check_unexpected()

    def _may_be_new(self, name: str) -> bool:
        """Whether the file may lack this weight: a new head, for a class other than the file's."""
        model = self._model
        is_same_class = type(model).__name__ in (model.config.architectures or ())
        is_inside = model.base_model is model or name.startswith(model.base_model_prefix + ".")
        return not (is_inside or is_same_class) or "pooler" in name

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
        if not self.gguf:  # older checkpoints lack some buffers, which the model then makes
            names = names & dict(self._model.named_parameters()).keys()
        for name in sorted(names):
            sibling = self.tensors.get(name.removesuffix("bias") + "weight")
            is_needed = not self._may_be_new(name) or (
                isinstance(sibling, Rows) and sibling.is_packed
            )
            if is_needed and not any(re.search(pattern, name) for pattern in optional):
                raise self.contents.error(name, "the config needs it, but the checkpoint lacks it")

    def _check_unexpected(self) -> None:
        """The class that the user chose may lack whole parts, such as the head, but no more."""
        model = self._model
        paths = {path for path, _ in model.named_modules()}
        for name in sorted(self.unexpected):
            layer = re.match(r".*?\.\d+(?=\.)", name)
            owner = layer[0] if layer else name.rpartition(".")[0]
            if paths & {owner, owner.removeprefix(model.base_model_prefix + ".")}:
                raise self.contents.error(name, f"{type(model).__name__} has no use for it")


def _are_same(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, Rows) and isinstance(second, Rows):
        return first.numbers.equal(second.numbers)
    return False
