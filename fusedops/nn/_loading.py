"""From the plain tensors of a state dict to values for a module's packed parameters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedops._core.dtypes import WIDE_FLOATS
from fusedops._parameter import sharding
from fusedops._parameter.packing import Packing
from fusedops._parameter.tensor import PackedTensor

from . import _migration, _settings
from ._settings import KEY


def _described(packing: Packing) -> list[Any]:
    return [(part.format, *(part.options or ())) for part in packing.layout.parts]


def _like(ours: Packing, given: Packing) -> Packing:
    """Raises unless the bytes mean the same. Only scales may have a narrower dtype."""
    if _described(given) != _described(ours) or given.tensors.keys() != ours.tensors.keys():
        theirs, mine = ([*_described(each), *each.tensors] for each in (given, ours))
        raise RuntimeError(f"it was saved as {theirs}, but this layer is {mine}")
    tensors, codes = {}, {part.keys[0] for part in ours.layout.parts}
    for key, held in ours.tensors.items():
        tensor, name = given.tensors[key], key.removesuffix("_0")
        are_floats = tensor.dtype in WIDE_FLOATS and held.dtype in WIDE_FLOATS
        is_widening = are_floats and held.itemsize > tensor.itemsize and key not in codes
        if tensor.dtype != held.dtype and not is_widening:
            raise RuntimeError(
                f"{name} was saved as {tensor.dtype}, but this layer has {held.dtype}"
            )
        is_flat = given.layout.parts[0].format == "bnb4" or held.numel() == 1
        if tensor.shape != held.shape and not (is_flat and tensor.numel() == held.numel()):
            raise RuntimeError(f"{name} has shape {[*tensor.shape]}, but needs {[*held.shape]}")
        tensors[key] = tensor.to(held.dtype).reshape(held.shape)
    return Packing(ours.layout, tensors)


def _by_keys(ours: dict[str, Packing], state: Any, prefix: str) -> dict[str, Packing]:
    """For a state without settings, as another library saves it, and for shards."""
    found = {}
    for name, keys in _settings.keys_of(ours).items():
        given = {
            inner: state.pop(prefix + key) for key, inner in keys.items() if prefix + key in state
        }
        local = {key: t.to_local() if sharding.is_distributed(t) else t for key, t in given.items()}
        if given:
            found[name] = Packing(ours[name].layout, ours[name].tensors | local)
    return found


def weights_in(module: Any, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    """By parameter, placed as it is. Their keys are taken out of `state`."""
    ours, settings = module._packings(), state.pop(prefix + KEY, None)
    is_stated = settings is not None and not settings.is_meta
    extras = _settings.parse(settings)[2] if is_stated else {}
    are_shards = any(sharding.is_distributed(state.get(prefix + key)) for key in module._keys)
    if are_shards and is_stated and not settings.cpu().equal(module._packed_state()[KEY]):
        raise RuntimeError(f"it was saved as {_settings.parse(settings)[1]}, unlike this layer")
    if is_stated and not are_shards:
        found = _settings.read(settings, lambda key: state.pop(prefix + key, None))
    else:
        found = _by_keys(ours, state, prefix)
    found |= _migration.stacks_in(module, state, prefix)

    weights = {}
    for name, packing in found.items():
        if (current := module._parameters.get(name)) is None:
            raise RuntimeError(f"it has a packed {name}, but this layer has no such parameter")
        dtype = _settings.dtype_in(extras) or state.get(prefix + "bias", current).dtype
        if sharding.is_distributed(current):
            is_local = are_shards or _migration.is_shard_of(current, extras)
            packing = packing if is_local else sharding.shard_like(current, packing)
        elif "shard" in extras:
            raise RuntimeError(f"it was saved as {extras['shard']}, but this layer is whole")
        # PEFT saves an embedding or a head with some adapters, and these go on any format.
        is_adapters = prefix.startswith("base_model.") and not sharding.is_distributed(current)
        packing = _like(ours[name], packing) if name in ours and not is_adapters else packing
        if not sharding.is_distributed(current) and packing.layout.shape != [*current.shape]:
            raise RuntimeError(f"it has shape {packing.layout.shape}, but needs {[*current.shape]}")
        with torch.inference_mode(False):
            weight = PackedTensor.on(packing.with_dtype(dtype))
        weights[name] = sharding.placed_like(current, weight)
    return weights
