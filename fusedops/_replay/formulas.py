"""Recognizes the formulas that kernels can take over, with the roundings that a model gave them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from .calls import Value
from .origins import Origins, columns, is_same, viewed_alike

_NEITHER: tuple[Any, Any] = None, None
_TANH_GELU = 2 * math.sqrt(2 / math.pi)
# By op and keywords: `a` and `b` of `x * sigmoid(a * x + b * x ** 3)`.
_ACTIVATIONS: dict[Any, tuple[float, float]] = {
    (torch.ops.aten.silu.default, ()): (1.0, 0.0),
    (torch.ops.aten.gelu.default, (("approximate", "tanh"),)): (_TANH_GELU, 0.044715 * _TANH_GELU),
}


class Gate(NamedTuple):
    x: Value
    up: Value
    linear: float
    cubic: float


class Norm(NamedTuple):
    """See csrc/core/norm.h."""

    x: Value
    weight: Value
    epsilon: float
    added: float
    rounds_first: bool


class Rotation(NamedTuple):
    """See csrc/core/attention.h."""

    x: Value
    cosines: Value
    sines: Value
    half: int


def _is_number(argument: Any) -> bool:
    return type(argument) in (int, float)


def _are_like(value: Value, *others: Any) -> bool:
    return all(type(other) is Value and other.dtype == value.dtype for other in others)


def gate_of(origins: Origins, value: Value) -> Gate | None:
    _, whole = origins.maker(value) or (None, value)
    for activated, up in origins.either_way(whole, "mul"):
        call, made = origins.maker(activated) or (None, None)
        factors = call and _ACTIVATIONS.get((call.op, call.kwargs))
        if call and made and factors and is_same(made, activated) and _are_like(value, made, up):
            x, up = (
                viewed_alike(origins.before_joining(part), whole, value)
                for part in (call.args[0], up)
            )
            return Gate(x, up, *factors) if x and up else None
    return None


def _normalized(origins: Origins, value: Any) -> tuple[Value, float] | None:
    """Of `x.float() * rsqrt(mean(x.float() ** 2) + epsilon)`: x and epsilon."""
    for wide, inverse in origins.either_way(value, "mul"):
        root = origins.arguments(inverse, "pow")
        (total,) = origins.arguments(inverse, "rsqrt") or (
            root[:1] if root[1:] == (-0.5,) else [None]
        )
        mean, epsilon = next(origins.either_way(total, "add"), _NEITHER)
        squares, *axes = origins.arguments(mean, "mean") or [None]
        base, *power = origins.arguments(squares, "pow") or _NEITHER
        x, other = origins.before_cast(wide), origins.before_cast(base)
        if x and other and is_same(x, other) and wide.dtype == base.dtype == torch.float32:
            is_mean = power == [2] and axes in ([(-1,), True], [(len(x.sizes) - 1,), True])
            return (x, epsilon) if is_mean and _is_number(epsilon) else None
    return None


def _weight_and_added(origins: Origins, factor: Any) -> tuple[Any, float]:
    """Of `weight`, `weight.float()` or `weight.float() + added`."""
    wide, added = next(origins.either_way(factor, "add"), _NEITHER)
    if not _is_number(added) or wide.dtype != torch.float32:
        wide, added = factor, 0.0
    return origins.before_cast(wide) or wide, added


def norm_of(origins: Origins, value: Value) -> Norm | None:
    _, whole = origins.maker(value) or (None, value)
    wide = origins.before_cast(whole)
    for normalized, weight in origins.either_way(wide or whole, "mul"):
        added = 0.0
        if wide:
            weight, added = _weight_and_added(origins, weight)
        elif _are_like(value, normalized):
            normalized = origins.before_cast(normalized)
        found = _normalized(origins, normalized)
        if found and _are_like(value, found[0], weight) and (wide or whole).dtype != torch.float64:
            x = viewed_alike(found[0], whole, value)
            is_row = (weight.sizes, weight.strides) == (value.sizes[-1:], (1,))
            return Norm(x, weight, found[1], added, not wide) if x and is_row else None
    return None


def _factor_of(origins: Origins, product: Any, x: Value) -> Value | None:
    for first, second in origins.either_way(product, "mul"):
        if _are_like(x, first, second) and is_same(first, x):
            return second
    return None


def _rotation_of_whole(origins: Origins, value: Value) -> Rotation | None:
    """`x * cosines + cat(-second, first) * sines`."""
    half = value.sizes[-1] // 2
    for along, across in origins.either_way(value, "add"):
        for swapped, sines in origins.either_way(across, "mul"):
            if len(parts := origins.parts(swapped)) == 2 and _are_like(value, sines, *parts):
                x = columns(parts[1], 0, 2 * half)
                (second,) = origins.arguments(parts[0], "neg") or [x]
                cosines = _factor_of(origins, along, x)
                if cosines and x.sizes == value.sizes and is_same(second, columns(x, half, half)):
                    return Rotation(x, cosines, sines, half)
    return None


def _rotation_of_halves(origins: Origins, value: Value) -> Rotation | None:
    """`cat(first * cosines - second * sines, second * cosines + first * sines)`."""
    parts, half = origins.parts(value), value.sizes[-1] // 2
    if len(parts) != 2 or len(terms := origins.arguments(parts[0], "sub")) != 2:
        return None
    for first, cosines in origins.either_way(terms[0], "mul"):
        if not _are_like(value, first, cosines) or first.sizes != columns(value, 0, half).sizes:
            continue
        second = columns(first, half, half)
        sines = _factor_of(origins, terms[1], second)
        for along, across in origins.either_way(parts[1], "add"):
            factors = _factor_of(origins, along, second), _factor_of(origins, across, first)
            if sines and factors == (cosines, sines):
                return Rotation(columns(first, 0, 2 * half), cosines, sines, half)
    return None


def rotation_of(origins: Origins, value: Value) -> Rotation | None:
    """RoPE, of all columns or of the first."""
    found = _rotation_of_whole(origins, value) or _rotation_of_halves(origins, value)
    if not found and len(parts := origins.parts(value)) == 2:
        found = _rotation_of_whole(origins, parts[0]) or _rotation_of_halves(origins, parts[0])
        if not found or not is_same(parts[1], columns(found.x, 2 * found.half, parts[1].sizes[-1])):
            return None
        return found._replace(x=columns(found.x, 0, value.sizes[-1]))
    return found
