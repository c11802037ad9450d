"""Chains of casts and floor divisions by an integer."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from fusedops._core.division import wrap
from fusedops._core.dtypes import CHAIN, FLOAT8, may_round_twice, name_of

from .graph import CAST, Match, dtype_of, is_call, is_tensor, tensor_of

# Eager's cast to FP8 does not saturate in every release.
_DTYPES = set(CHAIN) - set(FLOAT8)


def _divides(node: Any) -> bool:
    if not is_call(node, torch.ops.aten.div.Tensor_mode) or node.kwargs["rounding_mode"] != "floor":
        return False
    x, divisor = node.args
    if not is_tensor(x) or type(divisor) is not int or dtype_of(x) != dtype_of(node):
        return False
    if dtype_of(x).is_floating_point and tensor_of(x).device.type != "cpu":
        return False  # there, eager multiplies by the reciprocal
    return dtype_of(x) in _DTYPES and wrap(divisor, dtype_of(x)) != 0


def _is_link(node: Any) -> bool:
    if not is_call(node, CAST):
        return _divides(node)
    x = node.args[0]
    dtypes = dtype_of(x), dtype_of(node)
    if not _DTYPES.issuperset(dtypes) or may_round_twice(*dtypes):
        return False
    # Each step divides before it casts, and only for an integer does `// 1` change nothing.
    return not dtype_of(x).is_floating_point or (_divides(x) and len(x.users) == 1)


def match_chain(root: Node) -> Match | None:
    nodes: list[Any] = []
    x: Any = root
    while _is_link(x) and (x is root or len(x.users) == 1):
        nodes.insert(0, x)
        x = x.args[0]
    if not any(map(_divides, nodes)):
        return None
    divisors, dtypes = [], []
    for previous, node in zip([None, *nodes], nodes, strict=False):
        if _divides(node) or not _divides(previous):
            divisors.append(node.args[1] if _divides(node) else 1)
            dtypes.append("")
        dtypes[-1] = name_of(dtype_of(node))
    op = torch.ops.fusedops.cast_floordiv.default
    return Match(nodes, lambda emit: emit(op, x, divisors, dtypes))
