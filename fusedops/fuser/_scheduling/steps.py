"""From graph nodes to the steps that back ends run, with every conversion and rounding explicit."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import torch

from fusedops._core.division import wrap
from fusedops._core.dtypes import holds, name_of

from .._graph.nodes import Node, is_number
from .._graph.operations import OPERATIONS, register_of


class Scalar(NamedTuple):
    """A number that the host converts for `dtype` and hands to the kernel."""

    argument: int | None  # of the graph; None for a constant
    is_real: bool
    bits: int  # of a constant, since 0.0 and -0.0 would compare equal
    dtype: torch.dtype
    use: str = "value"  # see `checked_integer`

    @property
    def constant(self) -> int | float:
        return struct.unpack("d", struct.pack("q", self.bits))[0] if self.is_real else self.bits

    def __str__(self) -> str:
        return repr(self.constant) if self.argument is None else f"argument {self.argument}"


def _constant(number: int | float, dtype: torch.dtype, use: str = "value") -> Scalar:
    if isinstance(number, float):
        return Scalar(None, True, struct.unpack("q", struct.pack("d", number))[0], dtype, use)
    return Scalar(None, False, int(number), dtype, use)


class Step(NamedTuple):
    """Only loads, stores and conversions meet dtypes that are not register types.

    `kind` is an operation, or one of these, each with its `detail`: "load" and "store" (an access),
    "reduce" (an access, and the operation that joins two values), "across_row" (that operation),
    "scalar" and "divide_by" (a Scalar), "number" (a Scalar of our own, which may become source
    text), "convert".
    """

    kind: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    detail: Any = None

    @property
    def access(self) -> Any:
        """Where it reads or writes memory, or None."""
        if self.kind == "reduce":
            return self.detail[0]
        return self.detail if self.kind in ("load", "store") else None

    def with_access(self, access: Any) -> Step:
        return self._replace(detail=(access, self.detail[1]) if self.kind == "reduce" else access)

    def __str__(self) -> str:
        arguments = [f"t{operand}" for operand in self.operands]
        if self.kind == "reduce":
            arguments.append(self.detail[1])
        if self.detail is not None:
            arguments.append(str(self.detail) if self.access is None else f"access {self.access}")
        return f"{name_of(self.dtype)} {self.kind}({', '.join(arguments)})"


def numbered_accesses(steps: list[Step]) -> tuple[list[Any], list[Step]]:
    """The accesses that the steps hold, and the steps with a place in that list for each."""
    accesses = [step.access for step in steps if step.access is not None]
    return accesses, [
        step if step.access is None else step.with_access(accesses.index(step.access))
        for step in steps
    ]


def live_steps(steps: list[Step]) -> list[Step]:
    """Those that lead to a write, numbered anew."""
    live = {number for number, step in enumerate(steps) if step.kind in ("store", "reduce")}
    for number in reversed(range(len(steps))):
        if number in live:
            live.update(steps[number].operands)
    renumbered = {old: new for new, old in enumerate(sorted(live))}
    return [
        step._replace(operands=tuple(renumbered[operand] for operand in step.operands))
        for step in map(steps.__getitem__, renumbered)
    ]


class StepBuilder:
    """A value is the number of the step that gives it in its own dtype. Equal steps are shared."""

    def __init__(self, arguments: list[Node]) -> None:
        self._steps: list[Step] = []
        self._numbers: dict[Step, int] = {}
        self._widened: dict[int, int] = {}  # values that were narrowed without loss
        self._absolute: set[int] = set()
        self._arguments = {node: number for number, node in enumerate(arguments)}

    def add(self, *fields: Any) -> int:
        step = Step(*fields)
        if step not in self._numbers:
            self._numbers[step] = len(self._steps)
            self._steps.append(step)
        return self._numbers[step]

    def finish(self) -> list[Step]:
        return live_steps(self._steps)

    def from_host(self, node: Node, dtype: torch.dtype, use: str = "value") -> int:
        """A number or a 0-dim CPU tensor. The host rounds to float32 and wraps integers."""
        host_dtype = register_of(dtype) if dtype.is_floating_point or dtype == torch.bool else dtype
        if node.kind == "constant":
            scalar = _constant(node._detail, host_dtype, use)
        else:
            scalar = Scalar(self._arguments[node], node.dtype.is_floating_point, 0, host_dtype, use)
        value = self.add("scalar", register_of(dtype), (), scalar)
        return self._narrow(value, dtype, dtype == node.dtype or not dtype.is_floating_point)

    def cast(self, node: Node, value: int) -> int:
        (source,), dtype = node.operands, node.dtype
        host_can = dtype.is_floating_point or not (
            source.dtype.is_floating_point or dtype == torch.bool
        )
        if is_number(source) and host_can:
            return self.from_host(source, dtype, node._detail or "value")
        value = self._widen(value)
        if dtype == torch.bool:
            return self._narrow(value, dtype, exact=False)
        if node._detail != "once":  # as in eager, small types are reached through their register's
            value = self._convert(value, register_of(dtype))
        return self._narrow(value, dtype, holds(dtype, source.dtype))

    def apply(self, node: Node, operands: list[int]) -> int:
        name, row = node.kind, OPERATIONS[node.kind]
        values = [self._widen(operand) for operand in operands]
        if name == "where":
            values.append(values.pop(0))
        first, last = self._steps[values[0]], self._steps[values[-1]]
        is_real = first.dtype.is_floating_point
        if name == "abs" and operands[0] in self._absolute:
            return operands[0]  # also for the most negative number, which is its own abs
        if not is_real and isinstance(row.triton, tuple) and not row.triton[0]:
            return operands[0]

        def emit(operation: str, *parts: Any) -> Step:
            steps = [
                part
                if isinstance(part, Step)
                else Step("number", first.dtype, (), _constant(part, first.dtype))
                for part in parts
            ]
            numbers = tuple(self.add(*step) for step in steps)
            if expand := OPERATIONS[operation].expand:
                return expand(emit, *steps)
            compares = OPERATIONS[operation].takes == "compare"
            return Step(operation, torch.int32 if compares else first.dtype, numbers)

        if (
            last.kind == "scalar"
            and last.detail.use == "divisor"
            and name in ("floor_divide", "remainder")
        ):
            divisor = last.detail
            is_one = divisor.argument is None and wrap(divisor.bits, divisor.dtype) == 1
            result = first if is_one else Step("divide_by", first.dtype, (values[0],), divisor)
            if name == "remainder":
                result = emit("sub", first, emit("mul", result, last))
            elif is_one:
                return operands[0]
        else:
            result = emit(name, *(self._steps[value] for value in values))
        exact = row.exact or (is_real and name in ("abs", "neg"))
        value = self._narrow(self.add(*result), node.dtype, exact)
        if name == "abs":
            self._absolute.add(value)
        return value

    def _convert(self, value: int, dtype: torch.dtype) -> int:
        return value if self._steps[value].dtype == dtype else self.add("convert", dtype, (value,))

    def _widen(self, value: int) -> int:
        if value in self._widened:
            return self._widened[value]
        return self._convert(value, register_of(self._steps[value].dtype))

    def _narrow(self, value: int, dtype: torch.dtype, exact: bool) -> int:
        if dtype == torch.bool and not exact:
            register = self._steps[value].dtype
            zero = self.add("number", register, (), _constant(0, register))
            value, exact = self.add("ne", torch.int32, (value, zero)), True
        narrowed = self._convert(value, dtype)
        if exact and self._steps[value].dtype == register_of(dtype):
            self._widened[narrowed] = value
        return narrowed
