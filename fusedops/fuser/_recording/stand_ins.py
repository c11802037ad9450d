"""Runs the user's function on stand-ins that note each call.

This happens on every call, which is why nothing that the function reads can go stale. It is a list
append per operation, where a torch.fx tracer would cost a hundred times that; and Dynamo can trace
it, and so guards on whatever the function reads.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusedops._core.dtypes import name_of
from fusedops._core.symbolic import on_host, varies
from fusedops._runtime import private

from .._caches import keep
from .._calls.formulas import POWERS
from .._calls.macros import MACROS
from .._calls.program import MEMORY_FORMATS, NO_GRAD, VERSION, Program, to_graph
from .._calls.spellings import (
    FUNCTIONS,
    MUTATING,
    OPERATORS,
    OPERATORS_BY_NAME,
    OTHER_DUNDERS,
    SPELLINGS,
)
from .._calls.table import CALLS
from .._errors import at_users_line
from .._running import dispatch

MOST_CALLS = 256
_TOO_LONG = (MOST_CALLS, f"the function makes more than {MOST_CALLS} calls")
NO_RESULT = (
    "the function must return a tensor computed from its arguments, or a tuple, list or dict of "
    "such tensors"
)
_INTEGERS = (int, torch.SymInt)
_STRUCTURAL = frozenset(name for name, call in CALLS.items() if call.structural)
_POWER_TEXTS = {power: repr(float(power)) for power in POWERS}
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
_IGNORED = ("inplace", "_stacklevel")
_described: dict[Any, Any] = {}
_is_grad_enabled = torch.is_grad_enabled


class Tape:
    """The calls so far, and the values that they refer to by position."""

    def __init__(self, literals: dict[int, Any], fault: tuple[int, str] = _TOO_LONG) -> None:
        self.calls: list[Any] = []
        self.tensors: list[Tensor] = []
        self.sizes: list[Any] = []
        self.integers: list[Any] = []
        self.reals: list[Any] = []
        self.literals = literals  # by id, numbers that are part of the program, in encoded form
        self.fault = fault  # the number of a call that must fail, and why
        self.grad_mode = _is_grad_enabled()  # the caller's

    def close(self) -> None:
        self.fault = (len(self.calls), "a tensor escaped from a call of a fused function")

    def program(self, outputs: tuple[int, ...]) -> Program:
        return (VERSION, tuple(self.calls), outputs)

    def stand_in(self, tensor: Tensor) -> StandIn:
        self.tensors.append(tensor)
        return StandIn(self, -len(self.tensors))

    def record(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> StandIn:
        encoded: tuple[Any, ...] = ()
        for value in args:  # in line, because this is most of the cost of a call
            is_ours = type(value) is StandIn and value._tape is self
            encoded += (value._number if is_ours else self.encode(value, name),)
        keywords = (
            tuple([(key, self.encode(value, name)) for key, value in kwargs.items()])
            if kwargs
            else ()
        )
        if _is_grad_enabled() is not self.grad_mode:
            keywords += self._note_grad_mode(name)
        number = len(self.calls)
        if number == self.fault[0]:
            raise at_users_line(self.fault[1])
        self.calls.append((name, encoded, keywords))
        return StandIn(self, number)

    def _note_grad_mode(self, name: str) -> tuple[Any, ...]:
        """The keywords of a call whose grad mode is not the caller's."""
        if self.grad_mode and (torch.compiler.is_dynamo_compiling() or private.is_plain_no_grad()):
            return (NO_GRAD,)
        if any(tensor.requires_grad or private.has_tangent(tensor) for tensor in self.tensors):
            inner = "inference mode or an autograd.Function" if self.grad_mode else "enable_grad"
            raise at_users_line(f"{name}: gradients through {inner} cannot be fused")
        return ()

    def encode(self, value: Any, name: str) -> Any:
        if name in _STRUCTURAL and isinstance(value, _INTEGERS) and not isinstance(value, bool):
            self.sizes.append(value)
            return ("size", len(self.sizes) - 1)
        if isinstance(value, StandIn):
            if value._tape is not self:
                raise at_users_line(
                    f"{name}: a tensor escaped from another call of a fused function"
                )
            return value._number
        if value is None:
            return None
        if isinstance(value, bool):
            return ("plain", value, "bool")  # without "bool", True and 1 would be one key
        if isinstance(value, str):
            return ("plain", value)
        if name == "pow" and isinstance(value, float) and not varies(value) and value in POWERS:
            return ("float", _POWER_TEXTS[value])  # a constant: each power has its formula
        if self.literals and id(value) in self.literals:
            return self.literals[id(value)]
        if isinstance(value, _INTEGERS):
            self.integers.append(value)
            return ("integer", len(self.integers) - 1)
        if isinstance(value, (float, torch.SymFloat)):
            if not self.literals and varies(value):
                return self.record("as_number", (on_host(value),))._number
            self.reals.append(value)
            return ("real", len(self.reals) - 1)
        if isinstance(value, Tensor):
            return self.stand_in(value)._number
        if isinstance(value, torch.dtype):
            return ("dtype", name_of(value))
        if isinstance(value, torch.device):
            return ("plain", value.type if value.index is None else f"{value.type}:{value.index}")
        if isinstance(value, torch.memory_format):
            return ("memory_format", MEMORY_FORMATS.index(value))
        if isinstance(value, (list, tuple)):
            return (
                "list" if isinstance(value, list) else "tuple",
                *[self.encode(item, name) for item in value],
            )
        if isinstance(value, slice):
            return (
                "slice",
                *[self.encode(part, name) for part in (value.start, value.stop, value.step)],
            )
        if value is ...:
            return ("ellipsis",)
        if hasattr(value, "dtype") and getattr(value, "shape", None) == ():  # a NumPy scalar
            return self.encode(value.item(), name)
        raise at_users_line(f"{name}: an argument of type {type(value).__name__} is not supported")

    def run_as_op(self, outputs: tuple[int, ...], autotune: bool) -> list[Tensor]:
        text = repr(self.program(outputs))
        return dispatch.fused(text, self.tensors, self.sizes, self.integers, self.reals, autotune)

    def describe(self, number: int) -> Any:
        """Something with a value's shape, dtype and device. Few functions ask, so it is lazy."""
        if number < 0:
            return self.tensors[-1 - number]
        if torch.compiler.is_compiling():
            return self.run_as_op((number,), False)[0]  # the compiler drops it as dead code
        with torch.no_grad():
            layouts = dispatch.layouts_of(self.tensors)
        key = layouts and (self.program((number,)), layouts, *self.sizes)
        if key is None or key not in _described:
            counts = (len(self.integers), len(self.reals))
            (node,) = to_graph(self.program((number,)), self.tensors, self.sizes, *counts).outputs
            described = _Description(torch.Size(node.sizes), node.dtype, node.device)
            return described if key is None else keep(_described, key, described)
        return _described[key]


class _Description:
    def __init__(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device


def _refuse(name: str) -> NoReturn:
    if name.endswith("_") and not name.endswith("__"):
        raise at_users_line(f"{name} mutates a tensor in place, which cannot be fused")
    raise at_users_line(f"{name} is not supported")


def _call(tape: Tape, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("inplace") or (name in ("relu", "silu") and len(args) > 1 and args[1]):
        rest = {key: value for key, value in kwargs.items() if key != "inplace"}
        return _in_place(f"{name} with inplace=True", name, args, rest)
    if kwargs:
        kwargs = {
            _SYNONYMS.get(key, key): value for key, value in kwargs.items() if key not in _IGNORED
        }
    if name not in MACROS:
        return tape.record(name, args, kwargs)
    if len(args) > 0 and isinstance(args[0], Tensor):
        args = (tape.stand_in(args[0]), *args[1:])
    try:
        return MACROS[name](*args, **kwargs)
    except TypeError as error:
        raise at_users_line(f"{name}: these arguments are not supported ({error})") from None


def _in_place(spelling: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StandIn:
    """The stand-in moves on to the new value. _calls/program.py refuses any older view of it."""
    target = args[0]
    if type(target) is not StandIn or target._number < 0:
        raise at_users_line(f"{spelling} mutates a tensor in place that the function did not make")
    tape = target._tape
    target._number = tape.record("assign", (target, _call(tape, name, args, kwargs)))._number
    return target


def _tapes_among(args: tuple[Any, ...], kwargs: Any) -> list[Tape]:
    values = [*args, *(kwargs or {}).values()]
    flat = [
        item
        for value in values
        for item in (value if isinstance(value, (list, tuple)) else [value])
    ]
    return [value._tape for value in flat if isinstance(value, StandIn)]


class StandIn:
    """Takes the place of a tensor. Operators and most methods are added below, from tables."""

    __slots__ = ("_number", "_tape")
    __array_ufunc__ = None  # a NumPy scalar on the left defers to us

    def __init__(self, tape: Tape, number: int) -> None:
        self._tape = tape
        self._number = number

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if kwargs and kwargs.get("out") is not None:
            raise at_users_line(
                f"{function.__name__}: out= mutates a tensor, which cannot be fused"
            )
        # Some of Tensor's operators are Python functions, of which Dynamo hands over copies.
        name = OPERATORS_BY_NAME.get(function.__name__) or FUNCTIONS.get(function)
        if name is None:
            _refuse(function.__name__)
        tape = _tapes_among(args, kwargs)[0]
        if name.endswith("="):
            return _in_place(function.__name__, name[:-1], args, kwargs or {})
        if name.startswith("."):  # a method of a captured tensor, with its own order of arguments
            owner = args[0] if type(args[0]) is StandIn else tape.stand_in(args[0])
            return getattr(owner, name[1:])(*args[1:], **(kwargs or {}))
        return _call(tape, name, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a tensor in a fused function has no attribute {name!r}")
        _refuse(name)

    def __hash__(self) -> int:
        return self._number

    def __len__(self) -> int:
        return self.shape[0]

    def __rtruediv__(self, other: Any) -> StandIn:
        if isinstance(other, (Tensor, StandIn)):
            return self._tape.record("div", (other, self))
        reciprocal = self._tape.record("reciprocal", (self,))  # as in eager
        return self._tape.record("mul", (reciprocal, other))

    __rdiv__ = __rtruediv__

    @property
    def shape(self) -> torch.Size:
        return self._tape.describe(self._number).shape

    @property
    def dtype(self) -> torch.dtype:
        return self._tape.describe(self._number).dtype

    @property
    def device(self) -> torch.device:
        return self._tape.describe(self._number).device

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> StandIn:
        return self._tape.record("permute", (self, list(range(self.ndim))[::-1]))

    @property
    def mT(self) -> StandIn:
        return self._tape.record("transpose", (self, -2, -1))

    def t(self) -> StandIn:
        return self.T

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def to(
        self, *args: Any, non_blocking: bool = False, copy: bool = False, **options: Any
    ) -> StandIn:
        for argument in args:
            if isinstance(argument, (StandIn, Tensor)):
                options.update(dtype=argument.dtype, device=argument.device)
            elif isinstance(argument, bool):
                copy = copy or ("non_blocking" in options and argument)
                options["non_blocking"] = argument
            else:
                options["dtype" if isinstance(argument, torch.dtype) else "device"] = argument
        options.pop("non_blocking", None)
        result = self._tape.record("to", (self, options.pop("dtype", None)), options)
        return self._tape.record("clone", (result,)) if copy else result

    def type(self, dtype: Any) -> StandIn:
        return self._tape.record("to", (self, dtype))

    def type_as(self, other: Any) -> StandIn:
        return self.to(other.dtype)

    def expand_as(self, other: Any) -> StandIn:
        return self._tape.record("expand", (self, other.shape))

    def where(self, condition: Any, other: Any) -> StandIn:
        return self._tape.record("where", (condition, self, other))


def _method(name: str, *fixed: Any) -> Callable[..., StandIn]:
    return lambda self, *args, **kwargs: _call(self._tape, name, (self, *args, *fixed), kwargs)


def _mutating(spelling: str, name: str) -> Callable[..., StandIn]:
    return lambda *args, **kwargs: _in_place(spelling, name, args, kwargs)


def _operator(name: str) -> Callable[..., StandIn]:
    return lambda self, other: self._tape.record(name, (self, other))


def _reflected(name: str) -> Callable[..., StandIn]:
    return lambda self, other: self._tape.record(name, (other, self))


def _refusal(reason: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise at_users_line(reason)

    return refuse


_CASTS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
_DATA_DEPENDENT = {
    "__bool__": "a branch on a tensor",
    "__float__": "float() of a tensor",
    "__int__": "int() of a tensor",
    "item": "item()",
    "tolist": "tolist()",
}
_METHODS: dict[str, Any] = {
    **{
        spelling: _method(name)
        for spelling, name in SPELLINGS.items()
        if callable(getattr(Tensor, spelling, None))
    },
    **{
        method: _mutating(method, name)
        for method, name in MUTATING.items()
        if hasattr(Tensor, method)
    },
    **{f"__{dunder}__": _operator(name) for dunder, (name, _) in OPERATORS.items()},
    **{f"__r{dunder}__": _reflected(name) for dunder, (name, _) in OPERATORS.items()},
    **{f"__i{dunder}__": _mutating(f"{sign}=", name) for dunder, (name, sign) in OPERATORS.items()},
    **{f"__{dunder}__": _method(name) for dunder, name in OTHER_DUNDERS.items()},
    **{name: _method("to", dtype) for name, dtype in _CASTS.items()},
    **{
        name: _refusal(f"{what} depends on its data, which cannot be fused; use torch.where")
        for name, what in _DATA_DEPENDENT.items()
    },
    "__invert__": _method("bitwise_not"),
    "__pos__": lambda self: self,
    "__setitem__": _refusal("item assignment mutates a tensor in place, which cannot be fused"),
    "__matmul__": _refusal("matmul is not supported"),
    "__iter__": _refusal("iterating over a tensor is not supported"),
}
for _name, _function in _METHODS.items():
    if vars(StandIn).get(_name) is None:
        setattr(StandIn, _name, _function)
