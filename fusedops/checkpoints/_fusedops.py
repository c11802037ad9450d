"""The state dicts of fusedops' own layers, with or without `save_pretrained`'s markers."""

from __future__ import annotations

import torch

from fusedops._parameter.packing import ORDERS, Packing
from fusedops.nn import _settings

from ._reading import Method, Options, Unclaimed, read_json_tensor


def _marker(name: str, file: Unclaimed) -> Options | None:
    tensor = file.tensors.get(name)
    if tensor is None or tensor.dtype != torch.uint8 or tensor.dim() != 1:
        return None
    return Options(file.contents.files[name], read_json_tensor(file.take(name)))


def _layer(prefix: str, file: Unclaimed) -> None:
    key, contents = prefix + _settings.KEY, file.contents
    has_tensors = any(f"{prefix}weight_{name}" in file.tensors for name in _settings.TENSORS)
    if not has_tensors and file.tensors[key][:2].tolist() != [*b'{"']:
        return  # another library's
    read_json_tensor(file.tensors[key])
    op, _, extras = _settings.parse(file.tensors[key])
    if "shard" in extras:
        raise ValueError(f"it is only {extras['shard']}")
    found = _settings.read(file.take(key), lambda name: file.take_any(prefix + name))
    if op == _settings.PARAMETERS:
        for name, packing in found.items():
            _parameter(prefix + name, packing, key, file)
        return
    (weight,) = found["weight"].weights

    # In the first release a stack was a layer with its parameter's name, or numbered parts there.
    module = prefix.removesuffix(".")
    parent, _, number = module.rpartition(".")
    name = prefix + "weight"
    if (
        len(weight.shape) == 3
        and number.isdecimal()
        and (parent in contents.joined or parent in file.tensors)
    ):
        name, dense_name = module, parent
        contents.joined[parent] = sorted([*contents.joined.get(parent, ()), name])
    elif len(weight.shape) == 3 and module in file.tensors:
        name = dense_name = module
    else:
        dense_name = name
    marker = _marker(dense_name, file)
    if extras.get("transposed") is True or (marker and marker.flag("transposed", False)):
        contents.transposed.add(dense_name)
    file.add(name, weight, key)


def _parameter(name: str, packing: Packing, key: str, file: Unclaimed) -> None:
    contents, weights = file.contents, packing.weights
    parts = [f"{name}.{at}" for at in range(len(weights))] if len(weights) > 1 else [name]
    for part, weight in zip(parts, weights, strict=True):
        file.add(part, weight, key)
    if len(parts) > 1:
        contents.joined[name] = parts
    if packing.layout.is_transposed:
        contents.transposed.add(name)
    rows, inputs = map(packing.orders.get, ORDERS)
    for order, length in zip((rows, inputs), packing.layout.shape, strict=False):
        if order is not None and not order.sort().values.equal(torch.arange(length)):
            raise ValueError(f"{name} has no valid order of {length} places")
    if packing.orders:
        contents.orders[name] = rows, None if inputs is None else inputs.argsort()


def _tied_layer(prefix: str, file: Unclaimed) -> None:
    name, contents = prefix + "weight", file.contents
    if marker := _marker(name, file):
        other = contents.entries.get(str(marker.values.get("same_as")))
        if other is None or isinstance(other, torch.Tensor):
            raise ValueError("the layer that it stands for is missing")
        file.add(name, other, name)


METHOD = Method({_settings.KEY: _layer, "weight": _tied_layer})
