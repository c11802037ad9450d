"""Operations that are formulas of others. As in eager, each computes wide and rounds once."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from fusedops._core.dtypes import name_of

from .._errors import FuseError
from .._graph.nodes import Graph, Node, Operand, promote
from .._graph.operations import OPERATIONS, register_of


class Value:
    """A node with operators, and with each row of OPERATIONS as a method."""

    def __init__(self, graph: Graph, node: Node, limits: Any = None) -> None:
        self.graph, self.node, self.limits = graph, node, limits  # those of the result's dtype

    def apply(self, name: str, *operands: Any) -> Any:
        nodes = [operand.node if isinstance(operand, Value) else operand for operand in operands]
        return Value(self.graph, self.graph.apply(name, *nodes), self.limits)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPERATIONS:
            raise AttributeError(name)
        return lambda *others: self.apply(name, self, *others)


_OPERATORS = {
    name: name for name in ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne", "neg")
}
_OPERATORS |= {"truediv": "div", "and": "bitwise_and", "or": "bitwise_or"}
for _name, _operation in _OPERATORS.items():
    setattr(Value, f"__{_name}__", lambda a, *b, name=_operation: a.apply(name, a, *b))
    setattr(Value, f"__r{_name}__", lambda a, b, name=_operation: a.apply(name, b, a))


def where(condition: Value, chosen: Any, otherwise: Any) -> Any:
    return condition.apply("where", condition, chosen, otherwise)


class Formula(NamedTuple):
    function: Callable[..., Any]  # on Values, with the parameters of torch's function
    # "any" and "real" are as in Operation. "floats" refuses integers, and "test" gives bool.
    takes: Literal["any", "real", "floats", "test"] = "floats"
    operands: int = 1  # the leading arguments that decide the dtype

    def build(self, graph: Graph, *args: Any, **kwargs: Any) -> Node:
        try:
            bound = inspect.signature(self.function).bind(*args, **kwargs)
        except TypeError as error:
            raise FuseError(f"these arguments are not supported ({error})") from None
        bound.apply_defaults()
        leading = [graph._node(operand) for operand in [*bound.arguments.values()][: self.operands]]
        dtype = graph._operand_dtype("div" if self.takes == "real" else "add", leading)
        if self.takes == "floats" and not dtype.is_floating_point:
            raise FuseError(f"the input is {name_of(dtype)}, but must be a float")
        wide = register_of(dtype) if dtype.is_floating_point else dtype
        limits = torch.finfo(dtype) if dtype.is_floating_point else None

        def widened(at: int, argument: Any) -> Any:
            is_option = at >= self.operands and (
                argument is None or isinstance(argument, bool | str)
            )
            return argument if is_option else Value(graph, graph.cast(argument, wide), limits)

        values = {
            name: widened(at, argument)
            for at, (name, argument) in enumerate(bound.arguments.items())
        }
        result = self.function(**values).node
        return result if self.takes == "test" else graph.cast(result, dtype)


def _is_inf(input: Any) -> Any:
    return input.abs() == math.inf if input.limits else input != input


def _sign(input: Any) -> Any:
    graph, dtype = input.graph, input.node.dtype
    above, below = (Value(graph, graph.cast(flags.node, dtype)) for flags in (input > 0, input < 0))
    return above if dtype == torch.bool else above.sub(below)


def _signbit(input: Any) -> Any:
    return input.apply("copysign", 1.0, input) < 0 if input.limits else input < 0


def _nan_to_num(input: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    if input.limits is None:
        return input
    high = where(input == math.inf, input.limits.max if posinf is None else posinf, input)
    low = where(input == -math.inf, input.limits.min if neginf is None else neginf, high)
    return where(input != input, 0.0 if nan is None else nan, low)


def _lerp(input: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, so that both ends are exact."""
    span = end - input
    return where(weight.abs() < 0.5, input + weight * span, end - span * (1 - weight))


def _softplus(input: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    scaled = input * beta
    return where(scaled > threshold, input, scaled.exp().log1p() / beta)


def _elu(input: Any, alpha: Any = 1.0) -> Any:
    return where(input > 0, input, input.expm1() * alpha)


def _logaddexp(input: Any, other: Any) -> Any:
    joined = input.maximum(other) + (-(input - other).abs()).exp().log1p()
    return where(_is_inf(input) & (input == other), input, joined)


def _times_log(input: Any, other: Any, log: Any) -> Any:
    return where((input == 0) & (other == other), 0.0, input * log)


def _logit(input: Any, eps: Any = None) -> Any:
    if eps is not None and input.limits.bits == 64:
        raise FuseError("eps is not supported for float64, where eager rounds it to float32")
    inside = input if eps is None else where(input < eps, eps, input.minimum(1 - eps))
    return (inside / (1 - inside)).log()


def _isclose(
    input: Any, other: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    if input.limits is None or input.limits.bits < 32:
        raise FuseError("it needs float32 or float64")
    gap = (input - other).abs()
    close = (input == other) | ((gap < math.inf) & (gap <= atol + (rtol * other).abs()))
    return close | ((input != input) & (other != other)) if equal_nan else close


def _truncated_quotient(input: Any, other: Any) -> Any:
    was_lowered = (input.remainder(other) != 0) & ((input < 0) != (other < 0))
    return input.floor_divide(other) + was_lowered


def _fmod(input: Any, other: Any) -> Any:
    if input.limits:
        return input.fmod(other)
    return where(other == 0, 0, input - _truncated_quotient(input, other) * other)


def _relu6(input: Any) -> Any:
    return input.maximum(0).minimum(6)


FORMULAS = {
    "addcdiv": Formula(
        lambda input, tensor1, tensor2, value=1: input + value * tensor1 / tensor2, operands=3
    ),
    "addcmul": Formula(
        lambda input, tensor1, tensor2, value=1: input + value * tensor1 * tensor2, "any", 3
    ),
    "celu": Formula(
        lambda input, alpha=1.0: where(input > 0, input, (input / alpha).expm1() * alpha)
    ),
    "deg2rad": Formula(lambda input: input * (math.pi / 180), "real"),
    "elu": Formula(_elu),
    "fmax": Formula(
        lambda input, other: where((input >= other) | (other != other), input, other), "any", 2
    ),
    "fmin": Formula(
        lambda input, other: where((input <= other) | (other != other), input, other), "any", 2
    ),
    "fmod": Formula(_fmod, "any", 2),
    "frac": Formula(lambda input: input - input.trunc()),
    "hardshrink": Formula(lambda input, lambd=0.5: where(input.abs() <= lambd, 0.0, input)),
    "hardsigmoid": Formula(lambda input: _relu6(input + 3) / 6),
    "hardswish": Formula(lambda input: input * _relu6(input + 3) / 6),
    "hardtanh": Formula(
        lambda input, min_val=-1.0, max_val=1.0: input.maximum(min_val).minimum(max_val)
    ),
    "heaviside": Formula(lambda input, values: where(input == 0, values, input > 0), "any", 2),
    "isclose": Formula(_isclose, "test", 2),
    "isfinite": Formula(
        lambda input: input.abs() < math.inf if input.limits else input == input, "test"
    ),
    "isinf": Formula(_is_inf, "test"),
    "isneginf": Formula(lambda input: _is_inf(input) & (input < 0), "test"),
    "isposinf": Formula(lambda input: _is_inf(input) & (input > 0), "test"),
    "leaky_relu": Formula(
        lambda input, negative_slope=0.01: where(input > 0, input, input * negative_slope)
    ),
    "lerp": Formula(_lerp, operands=3),
    "logaddexp": Formula(_logaddexp, operands=2),
    "logit": Formula(_logit, "real"),
    "logsigmoid": Formula(lambda input: input.minimum(0) - (-input.abs()).exp().log1p()),
    "mish": Formula(lambda input: input * input.exp().log1p().tanh()),
    "nan_to_num": Formula(_nan_to_num, "any"),
    "ndtr": Formula(lambda input: input.normal_cdf(), "real"),
    "rad2deg": Formula(lambda input: input * (180 / math.pi), "real"),
    "relu6": Formula(_relu6, "any"),
    "selu": Formula(lambda input: _elu(input, 1.6732632423543772) * 1.0507009873554805),
    "sign": Formula(_sign, "any"),
    "signbit": Formula(_signbit, "test"),
    "sinc": Formula(
        lambda input: where(input == 0, 1.0, (input * math.pi).sin() / (input * math.pi)), "real"
    ),
    "softplus": Formula(_softplus),
    "softshrink": Formula(
        lambda input, lambd=0.5: where(
            input.abs() <= lambd, input * 0, input - _sign(input) * lambd
        )
    ),
    "threshold": Formula(
        lambda input, threshold, value: where(input <= threshold, value, input), "any"
    ),
    "xlog1py": Formula(lambda input, other: _times_log(input, other, other.log1p()), "real", 2),
    "xlogy": Formula(lambda input, other: _times_log(input, other, other.log()), "real", 2),
}
TRUNCATED_QUOTIENT = Formula(_truncated_quotient, "any", 2)  # of integers
WITH_ALPHA = {
    "add": Formula(lambda input, other, alpha: input + alpha * other, "any", 2),
    "sub": Formula(lambda input, other, alpha: input - alpha * other, "any", 2),
}
TO_DECIMALS = {
    False: Formula(lambda input, power: (input * power).round() / power),
    True: Formula(lambda input, power: (input / power).round() * power),
}
# Eager's own shortcuts. It rounds the products of a cube, but not a root before its reciprocal.
POWERS: dict[float, Callable[[Any], Any]] = {
    1: lambda x: x * 1,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: x.rsqrt(),
    -1: lambda x: x.reciprocal(),
    -2: lambda x: (x * x).reciprocal(),
}
_ANY_POWER = Formula(lambda input, exponent: input.pow(exponent), operands=2)


def power(graph: Graph, input: Operand, exponent: Operand) -> Node:
    exponent = int(exponent) if isinstance(exponent, torch.SymInt) else exponent
    dtype = promote([graph._node(input), graph._node(exponent)])
    base: Any = Value(graph, graph.cast(input, dtype))
    if isinstance(exponent, Node) or (dtype.is_floating_point and exponent not in POWERS):
        return _ANY_POWER.build(graph, input, exponent)
    if dtype.is_floating_point:
        return POWERS[exponent](base).node
    if exponent < 0:
        raise FuseError("an integer has no negative power")
    result = base * 0 + 1
    for bit in f"{int(exponent):b}":
        result = result * result * base if bit == "1" else result * result
    return graph.cast(result.node, dtype)
