"""The table of elementwise operations.

Back ends compute in four register types: int32 (also for bool), int64, float32 and float64. A row
here needs `expand` or a line in csrc/cpu/simd/operations.h. _calls/formulas.py builds on these.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fusedops._core import division


@dataclass(frozen=True)
class Operation:
    arity: int
    # "real" turns integers into the default float, and "compare" gives bool.
    takes: Literal["any", "numbers", "integers", "bits", "real", "compare"]
    reference: Callable[..., Tensor] | None = None
    triton: str | tuple[str, str] = ""  # or one for integers and one for floats
    # In place of the back ends: `expand(emit, *operands)`, where `emit(name, *operands)` is a step.
    expand: Callable[..., Any] | None = None
    exact: bool = False  # the result needs no rounding to its dtype
    wide_scalars: bool = False  # a scalar operand is not narrowed to 16 bits
    slow: bool = False  # on a GPU, slower than a lookup


def register_of(dtype: torch.dtype) -> torch.dtype:
    if dtype.itemsize == 8:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def _shift_left(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((b >= 0) & (b < 8 * a.itemsize), a << (b & (8 * a.itemsize - 1)), 0)


def _shift_right(a: Tensor, b: Tensor) -> Tensor:
    return a >> torch.where((b >= 0) & (b < 8 * a.itemsize), b, 8 * a.itemsize - 1)


def _square_root(a: Tensor) -> Tensor:
    """On a CPU, eager's real root is not always correctly rounded, but its complex one is."""
    if not a.is_cpu:
        return a.sqrt()
    return torch.where(a > 0, torch.complex(a, torch.zeros_like(a)).sqrt().real, a.sqrt())


def _normal_cdf(x: Tensor) -> Tensor:
    """erfc magnifies the rounding of its argument, so that is measured and made up for."""
    a = x.abs().clamp(max=40)
    leading = a.to(torch.bfloat16 if a.itemsize == 4 else torch.float32).to(a.dtype)
    short, rest = 181 / 256, 7.5531186547524401e-05  # sqrt(1 / 2) in two parts
    scaled = a * math.sqrt(0.5)
    lost = (leading * short - scaled) + ((a - leading) * short + a * rest)
    tail = torch.erfc(scaled) * (0.5 - scaled * lost)
    return torch.where(x > 0, 1 - tail, tail)


def _gelu_tanh(emit: Any, x: Any) -> Any:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel."""
    factor = -2 * math.sqrt(2 / math.pi)
    series = emit("add", emit("mul", emit("mul", x, x), factor * 0.044715), factor)
    return emit("over_one_plus_exp", x, emit("mul", x, series))


def _comparison(reference: Callable[..., Tensor], sign: str) -> Operation:
    triton = f"({{0}} {sign} {{1}}).to(tl.int32)"
    return Operation(2, "compare", lambda a, b: reference(a, b).int(), triton, exact=True)


def _extreme(beats: Callable[..., Tensor], sign: str) -> Operation:
    """NaN wins, and of two zeros the first."""
    return Operation(
        2,
        "any",
        lambda a, b: torch.where(beats(b, a) | (b != b), b, a),
        f"tl.where(({{1}} {sign} {{0}}) | ({{1}} != {{1}}), {{1}}, {{0}})",
        exact=True,
    )


def _rounding(reference: Callable[..., Tensor], function: str) -> Operation:
    """It has no Triton form for integers, which stay as they are."""
    return Operation(1, "numbers", reference, ("", f"libdevice.{function}({{0}})"), exact=True)


def _in_float64(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Eager's float32 forms overflow or lose digits in places."""
    return lambda *values: function(*(value.double() for value in values)).to(values[0].dtype)


def _from_library(name: str, arity: int = 1) -> Operation:
    """libdevice and the C library have it under torch's name."""
    operands = ", ".join(f"{{{at}}}" for at in range(arity))
    triton = f"libdevice.{name}({operands})"
    return Operation(arity, "real", _in_float64(getattr(torch, name)), triton, slow=True)


_LIBRARY = (
    "sin cos tan asin acos atan sinh cosh asinh acosh atanh erf erfc exp2 expm1 log2 log10 log1p"
)

OPERATIONS = {
    "add": Operation(2, "any", torch.add, "{0} + {1}", wide_scalars=True),
    "sub": Operation(2, "numbers", torch.sub, "{0} - {1}", wide_scalars=True),
    "mul": Operation(2, "any", torch.mul, "{0} * {1}", wide_scalars=True),
    "div": Operation(2, "real", torch.div, "true_divide({0}, {1})", wide_scalars=True, slow=True),
    # A quotient above 2^24, which is clamped anyway, may be inexact.
    "quantizing_div": Operation(
        2, "real", torch.div, "quantizing_divide({0}, {1})", wide_scalars=True, slow=True
    ),
    "floor_divide": Operation(
        2, "numbers", division.floor_divide, "floor_divide({0}, {1})", wide_scalars=True, slow=True
    ),
    "remainder": Operation(2, "numbers", division.remainder, "remainder({0}, {1})", slow=True),
    "abs": Operation(1, "numbers", torch.abs, "tl.abs({0})"),
    "neg": Operation(1, "numbers", expand=lambda emit, x: emit("mul", x, -1)),
    "square": Operation(1, "numbers", expand=lambda emit, x: emit("mul", x, x)),
    "reciprocal": Operation(1, "real", expand=lambda emit, x: emit("div", 1, x)),
    "sqrt": Operation(1, "real", _square_root, "square_root({0})", slow=True),
    "minimum": _extreme(torch.lt, "<"),
    "maximum": _extreme(torch.gt, ">"),
    "relu": Operation(1, "numbers", expand=lambda emit, x: emit("maximum", x, 0), exact=True),
    "floor": _rounding(torch.floor, "floor"),
    "ceil": _rounding(torch.ceil, "ceil"),
    "trunc": _rounding(torch.trunc, "trunc"),
    "round": _rounding(torch.round, "rint"),
    "lt": _comparison(torch.lt, "<"),
    "le": _comparison(torch.le, "<="),
    "eq": _comparison(torch.eq, "=="),
    "ne": _comparison(torch.ne, "!="),
    "gt": Operation(2, "compare", expand=lambda emit, a, b: emit("lt", b, a), exact=True),
    "ge": Operation(2, "compare", expand=lambda emit, a, b: emit("le", b, a), exact=True),
    # In a loop's step the condition is the last operand, where torch has it first.
    "where": Operation(
        3,
        "any",
        lambda a, b, c: torch.where(c != 0, a, b),
        "tl.where({2} != 0, {0}, {1})",
        exact=True,
    ),
    "bitwise_and": Operation(2, "bits", torch.bitwise_and, "{0} & {1}", exact=True),
    "bitwise_or": Operation(2, "bits", torch.bitwise_or, "{0} | {1}", exact=True),
    "bitwise_xor": Operation(2, "bits", torch.bitwise_xor, "{0} ^ {1}", exact=True),
    "bitwise_not": Operation(1, "integers", expand=lambda emit, x: emit("bitwise_xor", x, -1)),
    "bitwise_left_shift": Operation(2, "integers", _shift_left, "shift_left({0}, {1})"),
    "bitwise_right_shift": Operation(
        2, "integers", _shift_right, "shift_right({0}, {1})", exact=True
    ),
    # These are within a bound, not exact.
    "exp": Operation(1, "real", torch.exp, "libdevice.exp({0})", slow=True),
    "log": Operation(1, "real", torch.log, "libdevice.log({0})", slow=True),
    "tanh": Operation(1, "real", torch.tanh, "libdevice.tanh({0})", slow=True),
    **{name: _from_library(name) for name in _LIBRARY.split()},
    **{name: _from_library(name, 2) for name in ("atan2", "hypot", "pow", "fmod", "copysign")},
    "normal_cdf": Operation(1, "real", _normal_cdf, "normal_cdf({0})", slow=True),
    # One step, so that a CPU divides while it works out the next power.
    "over_one_plus_exp": Operation(
        2,
        "real",
        lambda a, b: a / (b.exp() + 1),
        "over_one_plus_exp({0}, {1})",
        slow=True,
    ),
    "rsqrt": Operation(1, "real", expand=lambda emit, x: emit("div", 1, emit("sqrt", x))),
    "sigmoid": Operation(
        1, "real", expand=lambda emit, x: emit("over_one_plus_exp", 1, emit("mul", x, -1))
    ),
    "silu": Operation(
        1, "real", expand=lambda emit, x: emit("over_one_plus_exp", x, emit("mul", x, -1))
    ),
    "gelu": Operation(1, "real", expand=lambda emit, x: emit("mul", x, emit("normal_cdf", x))),
    "gelu_tanh": Operation(1, "real", expand=_gelu_tanh),
}
