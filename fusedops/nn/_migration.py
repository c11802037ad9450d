"""Opens what earlier releases stored.

Their layers held a dequantize call with its tensors as buffers, and each stack of a transformers
model was a layer, or a list of them.
"""

from __future__ import annotations

import itertools
from typing import Any

from torch.nn import Module, ModuleList
from torch.utils.weak import WeakIdKeyDictionary

from fusedops._parameter.packing import Packing
from fusedops._parameter.tensor import frozen

from . import _settings
from ._settings import KEY

_parameters: Any = WeakIdKeyDictionary()  # by an old layer's first buffer, so that ties hold


class Joined(ModuleList):
    """Pickles have it for a stack in parts."""


def upgrade_layer(layer: Any) -> None:
    attributes = vars(layer)
    if "_options" not in attributes:
        return
    op, options, names, dtype = map(attributes.pop, ("op", "_options", "_names", "_dtype"))
    tensors = {name: layer._buffers.pop(f"weight_{name}") for name in names}
    for name in ("_recipe", "_is_turned"):
        attributes.pop(name, None)
    layer._non_persistent_buffers_set.discard(KEY)
    if (first := tensors[names[0]]) not in _parameters:
        weight = _settings.weight_of(op, options, tensors)
        _parameters[first] = frozen(Packing.of([weight], dtype).savable())
    layer._hold({"weight": _parameters[first]})


def pickled_stacks(module: Any) -> dict[str, Packing]:
    """Takes the layers out of a module of experts. It has no hook that unpickling would call."""
    stacks = {}
    for name in module._modules.keys() & {"gate_up_proj", "up_proj", "down_proj"}:
        held = module._modules[name]
        layers: list[Any] = [*held] if isinstance(held, Joined) else [held]
        weights = [layer.packed_weight for layer in layers]
        stacks[name] = Packing.of(weights, layers[0].weight.dtype, module.is_transposed)
        del module._modules[name]
    return stacks


def restore_ties(model: Module) -> None:
    if ties := vars(model).pop("_dense_ties", None):
        vars(model)["_tied_weights_keys"], vars(model)["all_tied_weights_keys"] = ties


def stacks_in(module: Any, state: dict[str, Any], prefix: str) -> dict[str, Packing]:
    """Takes them out of a state dict."""

    def weights_under(start: str) -> list[Any]:
        settings = state.pop(start + KEY)
        return _settings.read(settings, lambda key: state.pop(start + key, None))["weight"].weights

    stacks = {}
    for name, ours in module._packings().items():
        numbered = (f"{prefix}{name}.{at}." for at in itertools.count())
        starts = [*itertools.takewhile(lambda start: start + KEY in state, numbered)]
        starts += [f"{prefix}{name}."] * (f"{prefix}{name}.{KEY}" in state)
        if starts:
            stacks[name] = ours.remade([part for start in starts for part in weights_under(start)])
    return stacks


def is_shard_of(weight: Any, extras: dict[str, Any]) -> bool:
    """Each rank saved its own part as plain tensors. Raises for another rank's."""
    if "shard" in extras:
        mesh, dim = weight.device_mesh, getattr(weight.placements[0], "dim", None)
        ours = f"shard {mesh.get_local_rank()} of {mesh.size()} along {dim}"
        if extras["shard"] != ours:
            raise ValueError(f"it was saved as {extras['shard']}, but this layer is {ours}")
    return "shard" in extras
