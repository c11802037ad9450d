"""A recording: the calls of torch's ops that one run of a function made."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class NotReplayable(Exception):
    """Its text says why, as a clause about the function or model: "it draws random numbers"."""


class Value(NamedTuple):
    """A tensor, as a layout in a numbered piece of memory. A view is just another layout."""

    buffer: int
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def within(self, tensor: Tensor) -> Tensor:
        """This layout, in the memory of `tensor`."""
        if tensor.dtype == self.dtype:
            return tensor.as_strided(self.sizes, self.strides, self.offset)
        view = torch.empty(0, dtype=self.dtype, device=self.device)
        return view.set_(tensor.untyped_storage(), self.offset, self.sizes, self.strides)


class Call(NamedTuple):
    """Its arguments have Values in place of tensors, and tuples in place of lists."""

    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    operands: tuple[Value, ...]  # the Values among the arguments
    # If `op` returns several, one for each. A result fills a new buffer, unless this is a view.
    results: tuple[Value | None, ...]
    returns_several: bool = False
    writes: tuple[Value, ...] = ()  # the operands that it changes
    is_view: bool = False

    @classmethod
    def of(cls, op: Any, args: Sequence[Any], results: Sequence[Value | None]) -> Call:
        """For an op that returns a sequence, and changes no argument."""
        return cls(op, tuple(args), (), tuple(values_in(args)), tuple(results), True)

    @property
    def name(self) -> str:
        """Without its overload, such as "aten::add"."""
        return self.op._schema.name

    @property
    def outputs(self) -> list[Value]:
        """What it writes to, and what it returns."""
        return [value for value in (*self.writes, *self.results) if value is not None]

    @property
    def changed_buffers(self) -> list[int]:
        return [] if self.is_view else [value.buffer for value in self.outputs]


def values_in(arguments: Sequence[Any]) -> Iterator[Value]:
    for argument in arguments:
        if type(argument) is Value:
            yield argument
        elif type(argument) is tuple:
            yield from values_in(argument)


def map_values(function: Callable[[Any], Any], arguments: Any, kind: type = Value) -> Any:
    return tuple(
        [
            function(item)
            if type(item) is kind
            else map_values(function, item, kind)
            if type(item) is tuple
            else item
            for item in arguments
        ]
    )


@dataclass(frozen=True)
class Recording:
    inputs: tuple[Value, ...]
    calls: list[Call]
    result: Value
    # The tensors that the function found elsewhere, such as weights. A replay reads them anew.
    captured: dict[Value, Tensor]
    # Those that it made from Python's numbers alone.
    literals: dict[Value, Tensor]

    @property
    def written_buffers(self) -> set[int]:
        return {value.buffer for call in self.calls for value in call.writes}

    @functools.cached_property
    def _captured_storages(self) -> set[Any]:
        return {tensor.untyped_storage() for tensor in self.captured.values()}

    def reads(self, tensor: Tensor) -> bool:
        """Whether it has captured any of this tensor's storage."""
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        return is_plain and tensor.untyped_storage() in self._captured_storages

    def written_tensors(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Those that outlast a run on these inputs, and that it changes."""
        written = self.written_buffers
        pairs = (*zip(self.inputs, inputs, strict=True), *self.captured.items())
        return [tensor for value, tensor in pairs if value.buffer in written]

    def repeats(self, other: Recording) -> bool:
        def addresses(recording: Recording) -> dict[Value, int]:
            return {value: tensor.data_ptr() for value, tensor in recording.captured.items()}

        return (
            (self.calls, self.result, addresses(self))
            == (other.calls, other.result, addresses(other))
            and self.literals.keys() == other.literals.keys()
            and all(tensor.equal(other.literals[value]) for value, tensor in self.literals.items())
        )
