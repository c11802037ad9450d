"""Gives a model on the meta device the layers and the state dict of a checkpoint."""

from __future__ import annotations

import ctypes
import re
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedops._parameter import sharding
from fusedops._parameter.packing import Packing
from fusedops._parameter.tensor import PackedTensor, assign, frozen
from fusedops._parameter.writing import bytes_of
from fusedops.checkpoints._contents import Contents
from fusedops.checkpoints._rows import Rows, Source
from fusedops.nn import _mixture, _twins
from fusedops.nn._convert import carry_out, put_packed
from fusedops.nn._linear import is_conv1d
from fusedops.nn._recipe import Recipe
from fusedops.nn._selection import Selection, listed
from fusedops.nn._settings import keys_of

if TYPE_CHECKING:
    from ._arranging import Arranged  # it imports transformers


def widen_kept_modules(model: Any, dtype: torch.dtype) -> None:
    """Applies `_keep_in_fp32_modules` now. The host would cast packed tensors by it too."""
    if patterns := [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]:
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search("|".join(patterns), name):
                tensor.data = tensor.data.float()


def _packing_for(module: Any, name: str, rows: Any) -> Packing | None:
    if not isinstance(rows, Rows):
        return None
    dtype, is_stack = getattr(module, name).dtype, name != "weight"
    is_transposed = _mixture.is_transposed(module) if is_stack else is_conv1d(type(module))
    turned: Any = rows.mT if is_transposed else rows
    parts = turned.packed()
    if len(parts) == 1 or (parts and is_stack):
        return Packing.of(parts, dtype, is_stack and is_transposed)
    return rows.assembled(dtype) if type(module) is torch.nn.Linear else None


def keep_packed(model: Any, tensors: dict[str, Any], contents: Contents) -> None:
    """Swaps each layer whose weight is packed, and takes that out of `tensors`."""
    sharing: dict[Any, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        names = _mixture.stack_names(module) or ["weight"] * _twins.has_twin(module)
        if names and all(f"{path}.{name}" in tensors for name in names):
            held = tuple((name, id(tensors[f"{path}.{name}"])) for name in names)
            sharing.setdefault(held, []).append(path)
    for held, paths in sharing.items():
        module = model.get_submodule(paths[0])
        found: Any = {
            name: _packing_for(module, name, tensors[f"{paths[0]}.{name}"]) for name, _ in held
        }
        if all(found.values()):
            put_packed(model, paths, found)
            for name in [f"{path}.{name}" for path in paths for name in found]:
                del tensors[name]
        contents.release_pages()  # of the weights that had to be copied


def quantize(
    model: Any, tensors: dict[str, Any], contents: Contents, settings: Any, ties: Any = None
) -> None:
    """Packs a dense checkpoint a layer at a time, straight from its mapped files."""
    if not all(isinstance(entry, Tensor) for entry in contents.entries.values()):
        raise ValueError(
            f"quantization_config is for a dense checkpoint, but this one is {contents.kind}"
        )
    blanks = model.state_dict()
    recipe = Recipe(*(settings[key] for key in ("format", "group_size", "symmetric", "nested")))
    selection = Selection(
        model, settings["skip"], settings["experts"], settings["embeddings"], ties
    )
    new = {name.rpartition(".")[0] for name in blanks.keys() - tensors.keys()}
    selection.groups = [paths for paths in selection.groups if paths[0] not in new]

    def weight_of(name: str) -> Tensor:
        contents.release_pages()  # of the layer before
        stored, dtype = tensors[name], blanks[name].dtype
        return stored.dense(dtype) if isinstance(stored, Rows) else stored.to(dtype)

    carry_out(model, selection, recipe, weight_of)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if isinstance(weight, PackedTensor):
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


def take_packed(model: Any) -> dict[str, Any]:
    """The packed parameters move out of the model, so that the host places them like any other."""
    named = model.named_parameters(remove_duplicate=False)
    weights = {name: weight for name, weight in named if isinstance(weight, PackedTensor)}
    for name, weight in weights.items():  # a blank each, since the host ties them later
        path, _, leaf = name.rpartition(".")
        blank = weight.packing.mapped(lambda tensor: tensor.to("meta"))
        model.get_submodule(path)._parameters[leaf] = frozen(blank)
    return weights


def as_bytes(model: Any, path: str, weights: dict[str, Any]) -> dict[str, Tensor]:
    """A module's packed parameters for the disk, where accelerate stores NumPy's dtypes alone."""
    packings = {
        name: weights[f"{path}.{name}"].packing for name in model.get_submodule(path)._packings()
    }
    return {
        f"{path}.{key}": bytes_of(packings[name].tensors[inner])
        for name, keys in keys_of(packings).items()
        for key, inner in keys.items()
    }


def check_shards(model: Any, names: Iterable[str]) -> None:
    for name in names:
        if not sharding.local_packing(model.get_parameter(name)):
            raise ValueError(f"{name}: the ranks cannot share this packed weight in whole blocks")


def warn_of_decoding(sources: list[Source]) -> None:
    if decoded := [source.name for source in sources if source.was_decoded]:
        warnings.warn(
            f"fusedops: {listed(sorted(decoded))} had to be dequantized, because the model uses "
            "them in another way than a linear layer, an embedding or a stack of experts does",
            stacklevel=2,
        )


def leave_the_files(model: Any, contents: Contents) -> None:
    """Copies the tensors that are still views, so that no later change of a file reaches them."""

    def copied(tensor: Tensor) -> Tensor:
        return contents.off_the_files(tensor) if contents.is_mapped(tensor) else tensor.contiguous()

    # Arranging left small holes in the heap, which would stay resident beside the larger copies.
    ctypes.CDLL(None).malloc_trim(0)
    for held in (*model.parameters(), *model.buffers()):
        tensor = held._local_tensor if sharding.is_distributed(held) else held
        if isinstance(tensor, PackedTensor) and (packing := tensor.as_packing()):
            held.requires_grad_(False)  # the host thaws all that it loads
            assign(tensor, PackedTensor.on(packing.mapped(copied)))
        elif contents.is_mapped(tensor):
            tensor.data = contents.off_the_files(tensor.data)
