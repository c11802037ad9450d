"""Turns products of the same input, such as those of q, k and v, into one call."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from fusedops._ops.product import group_arguments, split
from fusedops._ops.registry import OPS
from fusedops._triton_kernels.facts.codes import FP8_FEWEST_TOKENS, LINEAR_MEMBERS

from .calls import Call, Recording

_PRODUCTS = {OPS[name].overloads.default: OPS[name] for name in ("linear", "linear_experts")}


def shared_and_member(call: Call) -> tuple[Any, Any] | None:
    """The arguments that a group's products have in common, and the others."""
    if call.op not in _PRODUCTS:
        return None
    named = _PRODUCTS[call.op].named(call.args)
    x, weight, _ = split(tuple(named.values()))
    may_be_fp8 = named.get("in_fp8") and math.prod(x.sizes[:-1]) >= FP8_FEWEST_TOKENS
    if named.get("batch_invariant") or may_be_fp8:
        return None
    return (x, named.get("expert_ids")), (*weight, named["bias"])


def _as_one(calls: list[Call]) -> Call:
    if len(calls) == 1:
        return calls[0]
    shared, members = zip(*map(shared_and_member, calls), strict=True)
    results = [*(call.results[0] for call in calls), None][:LINEAR_MEMBERS]
    x, ids = shared[0]
    arguments = group_arguments(x, ids, members)
    return Call.of(torch.ops.fusedops.linear_group.default, arguments, results)


def with_grouped_products(recording: Recording) -> Recording:
    """A product moves up to the first of its group, if its operands are by then what it needs."""
    groups: list[list[Call]] = []
    latest: dict[Any, int] = {}  # by their shared arguments, the place of the last group
    changed_at: dict[int, int] = {}  # by buffer
    for call in recording.calls:
        product, place = shared_and_member(call), len(groups)
        if product:
            earlier = latest.get(product[0], -1)
            is_ready = all(changed_at.get(value.buffer, -1) < earlier for value in call.operands)
            if is_ready and len(groups[earlier]) < LINEAR_MEMBERS:
                place = earlier
            latest[product[0]] = place
        if place == len(groups):
            groups.append([])
        groups[place].append(call)
        changed_at.update(dict.fromkeys(call.changed_buffers, place))
    return dataclasses.replace(recording, calls=[*map(_as_one, groups)])
