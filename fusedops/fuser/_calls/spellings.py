"""The functions, methods and operators by which PyTorch spells each call that can be fused."""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops._ops.chain import cast_floordiv_by
from fusedops._ops.registry import ELEMENTWISE_OPS

from .macros import MACROS
from .table import ALIASES, CALLS

SPELLINGS = {name: name for name in (*CALLS, *MACROS) if name not in ELEMENTWISE_OPS} | ALIASES
MUTATING = {
    f"{spelling}_": name
    for spelling, name in SPELLINGS.items()
    if name in MACROS or not CALLS[name].aliases
}
OPERATORS = {
    "add": ("add", "+"),
    "sub": ("sub", "-"),
    "mul": ("mul", "*"),
    "truediv": ("div", "/"),
    "floordiv": ("floor_divide", "//"),
    "mod": ("remainder", "%"),
    "pow": ("pow", "**"),
    "and": ("bitwise_and", "&"),
    "or": ("bitwise_or", "|"),
    "xor": ("bitwise_xor", "^"),
    "lshift": ("bitwise_left_shift", "<<"),
    "rshift": ("bitwise_right_shift", ">>"),
}
OTHER_DUNDERS = {
    name: name for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "getitem")
}

OPERATORS_BY_NAME = {
    f"__{side}{dunder}__": f".__{side}{dunder}__" for dunder in OPERATORS for side in ("", "r")
}
# Some of Tensor's operators wrap another function, and carry that one's `__name__`.
OPERATORS_BY_NAME |= {"__rdiv__": ".__rtruediv__", "pow": "pow", "pow_": "pow="}

_quantize_dynamic = torch.ops.fusedops.quantize_dynamic
# What `__torch_function__` may be handed. Tensor's methods are for captured tensors. A name that
# starts with "." is a method of StandIn, and one that ends with "=" works in place.
FUNCTIONS: dict[Any, str] = {
    **{
        getattr(owner, spelling): name
        for spelling, name in SPELLINGS.items()
        for owner in (torch, F, Tensor, torch.special)
        if callable(getattr(owner, spelling, None))
    },
    **{
        getattr(owner, spelling): f"{name}="
        for spelling, name in MUTATING.items()
        for owner in (torch, F, Tensor)
        if hasattr(owner, spelling)
    },
    **{
        getattr(owner, f"__{dunder}__"): name
        for dunder, name in [
            *((key, names[0]) for key, names in OPERATORS.items()),
            *OTHER_DUNDERS.items(),
        ]
        for owner in (Tensor, operator)
    },
    **{getattr(Tensor, name): f".{name}" for name in ("where", "to", "type_as", "expand_as")},
    **dict.fromkeys((_quantize_dynamic, _quantize_dynamic.default), "quantize_dynamic"),
    cast_floordiv_by: "cast_floordiv",
    **{
        form: name
        for name, op in ELEMENTWISE_OPS.items()
        if name in CALLS
        for form in (op.overloads, op.overloads.default)
    },
}
