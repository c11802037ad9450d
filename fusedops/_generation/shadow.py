"""A shadow is a copy of a model's modules around the same tensors.

Steps are recorded on one. So the model itself never changes, while other threads may be using it.
"""

from __future__ import annotations

import types
from typing import Any

from torch.nn import Module
from transformers import PretrainedConfig

from fusedops._replay.snapshot import PLAIN

from .attention import IMPLEMENTATION
from .obstacles import has_hub_kernel


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    if isinstance(value, PLAIN):
        return value
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, dict):
        entries = value.copy()
        for key, item in value.items():
            entries[key] = _copied(item, copies)
        return entries
    if type(value) in (list, tuple, set):
        return type(value)([_copied(item, copies) for item in value])
    if isinstance(value, types.MethodType) and id(value.__self__) in copies:
        return types.MethodType(value.__func__, copies[id(value.__self__)])
    if not isinstance(value, Module | PretrainedConfig):
        return value
    shadow = copies[id(value)] = object.__new__(type(value))
    vars(shadow).update(_copied(vars(value), copies))
    return shadow


def copy_of(model: Any) -> Any:
    """For a plain pass whose changes to attributes must not last."""
    return _copied(model, {})


def shadow_of(model: Any) -> Any:
    """It attends through fusedops, and has plain code for kernels from the Hub."""
    copies: dict[int, Any] = {}
    shadow = _copied(model, copies)
    for part in copies.values():
        attributes = vars(part)
        if isinstance(part, PretrainedConfig):
            attributes["_replaced_attn_implementation"] = part._attn_implementation or "eager"
            attributes["_attn_implementation_internal"] = IMPLEMENTATION
        elif has_hub_kernel(part):  # plain code can be fused with its neighbours, and that cannot
            attributes.pop("forward", None)
    return shadow
