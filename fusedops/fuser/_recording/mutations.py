"""Which tensors a PyTorch call writes to.

A fused function's kernel runs at its end, so it would miss what its inputs held before a write.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedops._core.checks import share_memory

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
# A table, since Dynamo cannot take a function's name apart.
IN_PLACE = dict.fromkeys(
    [
        *("__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS.split())),
        *(
            name
            for owner in (Tensor, torch, torch.nn.functional, torch.nn.init)
            for name in dir(owner)
            if name.endswith("_") and not name.endswith("__")
        ),
    ],
    True,
)


def _written_by_schema(function: Any, args: tuple[Any, ...]) -> list[Any]:
    """For a call through `torch.ops`, whose name need not say so."""
    names = function.overloads() if hasattr(function, "overloads") else ()
    overloads = [getattr(function, name) for name in names] or [function]
    return [
        value
        for overload in overloads
        if hasattr(overload, "_schema")
        for argument, value in zip(overload._schema.arguments, args, strict=False)
        if argument.alias_info and argument.alias_info.is_write
    ]


def written_by(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    targets = [kwargs.get(name) for name in ("out", "out_scales", "out_zero_points")]
    if IN_PLACE.get(function.__name__) or kwargs.get("inplace"):
        targets.append(args[0] if args else kwargs.get("tensor"))
    elif not torch.compiler.is_compiling():
        targets += _written_by_schema(function, args)
    flat = [
        item
        for target in targets
        for item in (target if isinstance(target, (list, tuple)) else [target])
    ]
    return [item for item in flat if isinstance(item, Tensor)]


def overlap(first: Tensor, second: Tensor) -> bool:
    if not torch.compiler.is_compiling() and (known := share_memory(first, second)) is not None:
        return known
    bases = [tensor if tensor._base is None else tensor._base for tensor in (first, second)]
    return bases[0] is bases[1]
