"""What a function's code shows: its literal numbers, and whether it reads anything from outside."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fusedops._ops.registry import ELEMENTWISE_OPS

from .._calls.spellings import FUNCTIONS

_MODULES = {"torch": "torch", "F": "torch.nn.functional", "fusedops": "fusedops"}
_OUTSIDE = ("GLOBAL", "DEREF", "NAME", "IMPORT", "MAKE_FUNCTION", "BUILD_CLASS")


def _numbers(constants: tuple[Any, ...]) -> Iterator[int | float]:
    for constant in constants:
        if isinstance(constant, tuple | CodeType):
            yield from _numbers(constant if isinstance(constant, tuple) else constant.co_consts)
        elif type(constant) in (int, float):
            yield constant


def literals_of(function: Any) -> dict[int, Any]:
    """The function's literal numbers by id, encoded as in a program.

    Unlike other numbers, these may be simplified away. They never become a kernel's source text.
    """
    if not isinstance(function, FunctionType):
        return {}
    # From Python 3.14 on, small integers are operands of an instruction.
    small = [
        instruction.argval
        for instruction in dis.get_instructions(function)
        if instruction.opname == "LOAD_SMALL_INT"
    ]
    return {
        id(number): ("plain", number) if isinstance(number, int) else ("float", repr(number))
        for number in _numbers((*function.__code__.co_consts, *small))
    }


def _is_fixed(value: Any) -> bool:
    ours = getattr(value, "__module__", "").startswith("fusedops.") and value.__name__ in (
        *ELEMENTWISE_OPS,
        "quantize_dynamic",
    )
    return isinstance(value, torch.dtype) or ours or (callable(value) and value in FUNCTIONS)


def is_sealed(function: Any) -> bool:
    """Whether it uses only its arguments, dtypes and supported calls.

    Then the layouts of its tensors decide its recording, and running it again can be skipped.
    """
    if not isinstance(function, FunctionType) or function.__defaults__ or function.__kwdefaults__:
        return False
    module = None
    for instruction in dis.get_instructions(function):
        operation, name = instruction.opname, instruction.argval
        if module is not None:
            value = (
                getattr(module, name, None) if operation in ("LOAD_ATTR", "LOAD_METHOD") else None
            )
            module = value if isinstance(value, ModuleType) else None
            if module is None and not _is_fixed(value):
                return False
        elif operation == "LOAD_GLOBAL" and name in _MODULES:
            module = function.__globals__.get(name)
            if getattr(module, "__name__", None) != _MODULES[name]:
                return False
        elif any(part in operation for part in _OUTSIDE):
            return False
    return True
