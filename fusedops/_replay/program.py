"""A recording as a flat list of instructions on registers, with none of the function's Python."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .calls import Call, Recording, Value, values_in


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    operands: Callable[[list[Any]], Sequence[Any]]  # picks them from the registers
    target: int | slice
    spent: list[int]  # the registers that no later instruction reads


def _picker(places: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(places) > 1:
        return operator.itemgetter(*places)  # which would give one item bare
    return lambda registers: [registers[place] for place in places]


def _listed(*items: Any) -> tuple[Any, ...]:
    return items


def _with_keywords(function: Any, names: Sequence[str], *values: Any) -> Any:
    count = len(values) - len(names)
    return function(*values[:count], **dict(zip(names, values[count:], strict=True)))


class _Linker:
    def __init__(self, recording: Recording) -> None:
        self.registers: list[Any] = [None] * len(recording.inputs)
        self.instructions: list[_Instruction] = []
        self._constants = recording.captured | recording.literals
        self._literals = {value.buffer: tensor for value, tensor in recording.literals.items()}
        # By buffer, the register of each of its layouts. The first is the one that filled it.
        self._layouts = {value.buffer: {value: at} for at, value in enumerate(recording.inputs)}
        self._last_use: dict[int, _Instruction] = {}  # of each register that an instruction fills

    def _holding(self, constant: Any) -> int:
        self.registers.append(constant)
        return len(self.registers) - 1

    def _emit(self, function: Any, operands: list[int], count: int | None = None) -> int:
        """The first register of its `count` results. With None, it returns a bare one."""
        first = len(self.registers)
        targets = range(first, first + (1 if count is None else count))
        self.registers += [None] * len(targets)
        target = first if count is None else slice(first, targets.stop)
        instruction = _Instruction(function, _picker(operands), target, [])
        self.instructions.append(instruction)
        for register in (*filter(self._last_use.__contains__, operands), *targets):
            self._last_use[register] = instruction
        return first

    def register_of(self, argument: Any) -> int:
        if type(argument) is not Value:
            if type(argument) is tuple and any(values_in(argument)):
                return self._emit(_listed, [*map(self.register_of, argument)])
            return self._holding(argument)
        if argument in self._constants:
            return self._holding(self._constants[argument])
        if argument.buffer in self._literals:
            return self._holding(argument.within(self._literals[argument.buffer]))
        layouts = self._layouts[argument.buffer]
        if argument not in layouts:
            layouts[argument] = self._emit(argument.within, [next(iter(layouts.values()))])
        return layouts[argument]

    def add(self, call: Call) -> None:
        function = getattr(call.op, "_op", call.op)  # one Python call fewer
        if call.kwargs:
            function = functools.partial(_with_keywords, function, [*dict(call.kwargs)])
        operands = [*map(self.register_of, (*call.args, *dict(call.kwargs).values()))]
        first = self._emit(function, operands, len(call.results) if call.returns_several else None)
        for register, value in enumerate(call.results, first):
            if value is not None:
                self._layouts[value.buffer] = {value: register}

    def free_all_but(self, result: int) -> None:
        for register, instruction in self._last_use.items():
            if register != result:
                instruction.spent.append(register)


class Program:
    """Call it with inputs that have the recorded layouts. Threads may do so at once."""

    def __init__(self, recording: Recording) -> None:
        linker = _Linker(recording)
        for call in recording.calls:
            if not call.is_view:
                linker.add(call)
        self._result = linker.register_of(recording.result)
        linker.free_all_but(self._result)
        self._registers, self._instructions = linker.registers, linker.instructions
        self._device = recording.result.device.type

    def __call__(self, *inputs: Tensor) -> Tensor:
        registers = self._registers.copy()
        registers[: len(inputs)] = inputs
        # Autocast's casts are in the recording.
        with torch.inference_mode(), torch.autocast(self._device, enabled=False):
            for function, operands, target, spent in self._instructions:
                registers[target] = function(*operands(registers))
                for register in spent:
                    registers[register] = None
        return registers[self._result]
