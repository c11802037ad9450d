"""Gives a model on the meta device the layers and the state dict of a checkpoint."""

from __future__ import annotations

import re
import warnings
from typing import Any

import torch
from torch import Tensor

from fusedops.checkpoints._rows import Rows
from fusedops.nn import _mixture, _pretrained, _twins
from fusedops.nn._assembled import AssembledLinear
from fusedops.nn._convert import carry_out
from fusedops.nn._holder import Holder
from fusedops.nn._plan import Plan, listed
from fusedops.nn._recipe import Recipe

from ._arranging import Arranged


def widen_kept_modules(model: Any, dtype: torch.dtype) -> None:
    """Applies `_keep_in_fp32_modules` now. The host would cast packed tensors by it too."""
    if patterns := [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]:
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search("|".join(patterns), name):
                tensor.data = tensor.data.float()


def _pack_experts(module: Any, stacks: dict[str, Any]) -> bool:
    is_transposed = _mixture.is_transposed(module)
    turned = {name: stack.mT if is_transposed else stack for name, stack in stacks.items()}
    parts = {name: own.packed() if isinstance(own, Rows) else [] for name, own in turned.items()}
    if all(parts.values()):
        _mixture.pack(module, parts)
    return all(parts.values())


def _packed_twin(layer: torch.nn.Module, rows: Any) -> torch.nn.Module | None:
    parts = (rows.mT if _twins.is_transposed(type(layer)) else rows).packed()
    if len(parts) == 1:
        return _twins.quantized_twin(layer, parts[0])
    assembly = type(layer) is torch.nn.Linear and rows.assembled()
    return AssembledLinear(assembly, layer) if assembly else None  # type: ignore[arg-type]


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
                if (twin := _packed_twin(module, rows)) is None:
                    continue
                if isinstance(twin, Holder):
                    twin._share_weight(twins.setdefault(id(rows), twin))
                model.set_submodule(path, twin)
                del tensors[f"{path}.weight"]
            else:
                continue
            arranged.contents.release_pages()  # of the weights that had to be copied


def quantize(model: Any, arranged: Arranged, settings: dict[str, Any]) -> None:
    """Packs a dense checkpoint a layer at a time, straight from its mapped files."""
    tensors, blanks = arranged.tensors, model.state_dict()
    recipe = Recipe(*(settings[key] for key in ("format", "group_size", "symmetric", "nested")))
    plan = Plan(model, settings["skip"], settings["experts"], settings["embeddings"], arranged.ties)
    is_new = {name.rpartition(".")[0] for name in blanks.keys() - tensors.keys()}
    plan.groups = [paths for paths in plan.groups if paths[0] not in is_new]

    def weight_of(name: str) -> Tensor:
        arranged.contents.release_pages()  # of the layer before
        own, dtype = tensors[name], blanks[name].dtype
        return own.dense(dtype) if isinstance(own, Rows) else own.to(dtype)

    carry_out(model, plan, recipe, weight_of)
    for name in tensors.keys() - model.state_dict().keys():
        del tensors[name]


class _Deferred:
    """Acts as a slice of safetensors, which the host reads only as it places each tensor."""

    def __init__(self, rows: Rows, dtype: torch.dtype, arranged: Arranged) -> None:
        self._rows, self._dtype, self._contents = rows, dtype, arranged.contents

    def get_dtype(self) -> str:
        return "F32"

    def get_shape(self) -> list[int]:
        return [*self._rows.shape]

    def __getitem__(self, index: Any) -> Tensor:
        with torch.device("cpu"):
            values = self._rows.dense(self._dtype).contiguous()[index]
        self._contents.release_pages()
        return values


def dense_state(model: Any, arranged: Arranged) -> dict[str, Any]:
    """What transformers is to load into the model's parameters."""
    state, blanks = dict[str, Any](), model.state_dict()
    for name, tensor in arranged.tensors.items():
        if name not in model.all_tied_weights_keys or arranged.ties.get(name) not in blanks:
            dtype = blanks[name].dtype
            state[name] = _Deferred(tensor, dtype, arranged) if isinstance(tensor, Rows) else tensor
    return state | {name: torch.empty(0) for name in arranged.unexpected}


def take_packed_state(model: Any) -> dict[str, Tensor]:
    """The packed buffers move out of the model, so that the host places them like any tensor."""
    state, layers = dict[str, Tensor](), [*model.named_modules(remove_duplicate=False)]
    for path, layer in layers:
        if isinstance(layer, Holder):
            state |= {f"{path}.{key}": own for key, own in layer._packed_state().items()}
        elif isinstance(layer, AssembledLinear):
            state |= dict(layer.named_buffers(path, recurse=False))
    for _, layer in layers:
        if isinstance(layer, Holder | AssembledLinear):
            layer.to("meta")
    return state


def warn_of_decoding(arranged: Arranged) -> None:
    if decoded := [source.name for source in arranged.sources if source.was_decoded]:
        warnings.warn(
            f"fusedops: {listed(sorted(decoded))} had to be dequantized, because the model uses "
            "them in another way than a linear layer, an embedding or a stack of experts does",
            stacklevel=2,
        )


def leave_the_files(model: Any, arranged: Arranged) -> None:
    """Copies the tensors that are still views, so that no later change of a file reaches them."""
    for tensor in (*model.parameters(), *model.buffers()):
        if arranged.contents.is_mapped(tensor):
            tensor.data = arranged.contents.off_the_files(tensor.data)
