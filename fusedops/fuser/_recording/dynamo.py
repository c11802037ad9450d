"""Recording while Dynamo traces the function.

Dynamo gives wrong answers for objects that only act like tensors: it takes `x == k` for False if
the number may change, and ignores the backward of an autograd.Function. So here the function gets
real tensors, and a mode records their calls. Each value is computed by a program of its own, which
the compiler drops as dead code unless something that was not recorded reads it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._calls.spellings import OPERATORS_BY_NAME
from .._errors import at_users_line
from .containers import leaves_of, map_leaves
from .mutations import IN_PLACE
from .stand_ins import NO_RESULT, StandIn, Tape
from .watcher import Watcher

# StandIn's methods, by the method of Tensor that each replaces.
_METHODS = {
    getattr(Tensor, name): method
    for name, method in vars(StandIn).items()
    if callable(method) and name not in ("__init__", "__hash__") and hasattr(Tensor, name)
}
# Strict export in torch 2.11 hands over these. Each has a method, and one for swapped sides.
_MIRRORS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_BUILTINS = [
    (getattr(operator, name), name, f"__{_MIRRORS.get(name[2:-2], 'r' + name[2:-2])}__")
    for name in vars(StandIn)
    if callable(vars(operator).get(name))
]
# Torch 2.16 hands over an op for each of these attributes.
_ATTRIBUTES = [(torch.ops.aten.numpy_T, "T"), (torch.ops.aten.mT, "mT")]
_running: list[Tape] = []  # a fused function that another calls is recorded as part of that one


def _call_on_stand_ins(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leads = len(args) > 0 and type(args[0]) is StandIn
    for builtin, name, mirrored in _BUILTINS:
        if function is builtin:
            return (
                getattr(args[0], name)(*args[1:]) if leads else getattr(args[1], mirrored)(args[0])
            )
    for op, name in _ATTRIBUTES:
        if function is op:
            return getattr(args[0], name)
    if leads and not OPERATORS_BY_NAME.get(function.__name__) and function in _METHODS:
        return _METHODS[function](*args, **kwargs)
    return StandIn.__torch_function__(function, (), args, kwargs)


class _Recorder(Watcher):
    def __init__(self, tape: Tape) -> None:
        super().__init__(tape)
        self._stand_ins: dict[Tensor, StandIn] = {}

    def admit(self, value: Any) -> None:
        if isinstance(value, Tensor) and value not in self._stand_ins:
            self._stand_ins[value] = self._tape.stand_in(value)

    def swap(self, value: Any) -> Any:
        """The stand-in of an argument, or of what was computed from one."""
        if not isinstance(value, Tensor):
            return value
        if value not in self._stand_ins and value._base is not None:
            # Older Dynamos take views such as `x.T` without telling the mode.
            bases = [
                stand_in if stand_in._base is None else stand_in._base
                for stand_in in self._stand_ins
            ]
            if any(base is value._base for base in bases):
                self.admit(value)
        return self._stand_ins.get(value, value)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        swapped, keywords = map_leaves(self.swap, (args, kwargs or {}))
        if not any(type(leaf) is StandIn for leaf in leaves_of((swapped, keywords))):
            if any(function is builtin for builtin, name, _ in _BUILTINS if name not in IN_PLACE):
                return function(*args)
            return super().__torch_function__(function, (), args, kwargs)
        first = swapped[0] if len(swapped) > 0 and type(swapped[0]) is StandIn else None
        before = None if first is None else first._number
        result = _call_on_stand_ins(function, swapped, keywords)
        if first is not None and first._number != before:
            return self._overwrite(args[0], first)
        if type(result) is StandIn or (
            type(result) is tuple and len(result) > 0 and type(result[0]) is StandIn
        ):
            return map_leaves(self._value_of, result)
        return result

    def _value_of(self, stand_in: StandIn) -> Tensor:
        (value,) = self._tape.run_as_op((stand_in._number,), False)
        self._stand_ins[value] = stand_in
        return value

    def _overwrite(self, target: Tensor, stand_in: StandIn) -> Tensor:
        if any(tensor._base is target for tensor in self._tape.tensors):
            raise at_users_line("a tensor is changed in place after a view of it was read")
        return target.copy_(self._tape.run_as_op((stand_in._number,), False)[0])


def record_with_dynamo(function: Callable[..., Any], args: Any, kwargs: Any, autotune: bool) -> Any:
    if _running:
        return function(*args, **kwargs)
    tape = Tape({})
    recorder = _Recorder(tape)
    map_leaves(recorder.admit, (args, kwargs))
    _running.append(tape)
    with recorder:
        returned = function(*args, **kwargs)
    _running.pop()
    returned = map_leaves(recorder.swap, returned)
    outputs = tuple([leaf._number for leaf in leaves_of(returned) if type(leaf) is StandIn])
    if not outputs:
        raise at_users_line(NO_RESULT)
    results = iter(tape.run_as_op(outputs, autotune))
    return map_leaves(lambda leaf: next(results) if type(leaf) is StandIn else leaf, returned)
