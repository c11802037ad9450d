"""The state dicts of fusedops' own layers, with or without `save_pretrained`'s markers."""

from __future__ import annotations

import torch

from fusedops._triton_kernels.facts.formats import ROWS
from fusedops.nn import _settings

from ._reading import Method, Options, Unclaimed, read_json_tensor

_TENSORS = {part.name for row in ROWS.values() for part in row.parts} | {"scale", "zero_point"}


def _marker(name: str, file: Unclaimed) -> Options | None:
    tensor = file.tensors.get(name)
    if tensor is None or tensor.dtype != torch.uint8 or tensor.dim() != 1:
        return None
    return Options(file.contents.files[name], read_json_tensor(file.take(name)))


def _layer(prefix: str, file: Unclaimed) -> None:
    key, contents = prefix + _settings.KEY, file.contents
    start = prefix + _settings.BUFFER
    tensors = {own: file.take(start + own) for own in _TENSORS if start + own in file.tensors}
    if not tensors and file.tensors[key][:2].tolist() != [*b'{"']:
        return  # another library's
    read_json_tensor(file.tensors[key])
    op, options, extras = _settings.decode(file.take(key))
    if "shard" in extras:
        raise ValueError(f"it is only {extras['shard']}")
    try:
        weight = _settings.checked_weight(op, options, tensors)
    except (KeyError, AttributeError) as error:
        raise ValueError(f"its settings are damaged ({error!r})") from None

    # A stack of experts has its parameter's name, and its parts are numbered.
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
    if (marker := _marker(dense_name, file)) and marker.flag("transposed", False):
        contents.transposed.add(dense_name)
    file.add(name, weight, key)


def _order(key: str, length: int, file: Unclaimed) -> torch.Tensor | None:
    order = file.take_any(key)
    if order is not None and not order.sort().values.equal(torch.arange(length)):
        raise ValueError(f"{key} is no order of {length} places")
    return order


def _assembled_layer(prefix: str, count: int, file: Unclaimed) -> None:
    contents, name = file.contents, prefix + "weight"
    parts = [f"{prefix}parts.{at}.weight" for at in range(min(count, len(contents.entries) + 1))]
    shapes = [contents.entries[part].shape for part in parts if part in contents.entries]
    if not parts or len(shapes) < len(parts) or len({shape[1:] for shape in shapes}) > 1:
        raise ValueError("one of its parts is missing, or has another width")
    rows = _order(prefix + "row_order", sum(shape[0] for shape in shapes), file)
    inputs = _order(prefix + "input_order", shapes[0][1], file)
    contents.joined[name] = parts
    contents.orders[name] = rows, None if inputs is None else inputs.argsort()


def _marked_layer(prefix: str, file: Unclaimed) -> None:
    """One that is made of parts, or is tied to another."""
    name, entries = prefix + "weight", file.contents.entries
    marker = _marker(name, file)
    if marker and "parts" in marker.values:
        _assembled_layer(prefix, marker.number("parts"), file)
    elif marker:
        other = entries.get(str(marker.values.get("same_as")))
        if other is None or isinstance(other, torch.Tensor):
            raise ValueError("the layer that it stands for is missing")
        file.add(name, other, name)


METHOD = Method({_settings.KEY: _layer, "weight": _marked_layer})
