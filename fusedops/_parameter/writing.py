"""Ops that write to a PackedTensor. It becomes dense, unless they leave its values as they were."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fusedops._core.checks import BadArgument

from .packing import Packing
from .reading import packing_of
from .tensor import GENERAL_RULES, PackedTensor, rule

_aten = torch.ops.aten


def is_alike(first: Packing, second: Packing) -> bool:
    """Whether the bytes of one mean the same in the other."""
    kinds = [
        (each.layout._replace(dtype=None), [(t.dtype, t.shape) for t in each.tensors.values()])  # type: ignore[arg-type]
        for each in (first, second)
    ]
    return kinds[0] == kinds[1] and [*first.tensors] == [*second.tensors]


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


@rule(_aten.copy_.default)
def _copy_packed(target: Any, source: Tensor, non_blocking: bool = False) -> Any:
    ours, theirs = packing_of(target), packing_of(source)
    if ours and theirs and not is_alike(ours, theirs):
        with contextlib.suppress(BadArgument):
            theirs = theirs.separable(0)  # as FSDP's shards are
    if not (ours and theirs and is_alike(ours, theirs)):
        return None
    # A slice may have a copy of the scales, or share them with the other rows.
    for key, tensor in () if target.is_whole or target.is_meta else ours.tensors.items():
        held, given = target.packing.tensors.get(key), theirs.tensors[key].to(tensor.device)
        is_view = held is not None and torch._C._is_alias_of(tensor, held)  # type: ignore[attr-defined]
        if not (is_view and tensor.numel() < held.numel()) and not bytes_of(tensor).equal(
            bytes_of(given)
        ):
            return None
    for key, tensor in ours.tensors.items():
        tensor.copy_(theirs.tensors[key], non_blocking)
    return target


def writing(targets: list[Any], run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """DDP, for one, writes to every parameter the values that it already has."""
    packed = [tensor for tensor in tree_leaves(targets) if isinstance(tensor, PackedTensor)]
    with torch.inference_mode(False), torch.no_grad():
        values = {tensor.packing: tensor.packing.values() for tensor in packed}
    plain = {id(tensor): tensor.view_in(values[tensor.packing]) for tensor in packed}
    args, kwargs = tree_map_only(
        PackedTensor, lambda t: plain[id(t)] if id(t) in plain else t.decoded(), (args, kwargs)
    )
    result = run(*args, **kwargs)
    for packing, written in values.items():
        if packing.dense is None and not (written.is_meta or written.equal(packing.values())):
            packing.dense = written
    given = {id(plain[id(tensor)]): tensor for tensor in packed}
    return tree_map(lambda each: given.get(id(each), each), result)


def _write(op: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.Tag.inplace_view in op.tags and op is not _aten.detach_.default:
        raise RuntimeError(f"{op} cannot reshape a packed weight: assign to its `data` instead")
    targets = [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return writing(targets, op, args, kwargs)


GENERAL_RULES[lambda op: op._schema.is_mutable] = _write
