"""Looks back from a value of a recording to the call that made it, through views."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

from .calls import Call, Recording, Value


def _axes(value: Value) -> list[tuple[int, int]]:
    """The size and stride of those that have more than one element."""
    return [axis for axis in zip(value.sizes, value.strides, strict=True) if axis[0] > 1]


def is_same(first: Value, second: Value) -> bool:
    places = [(*value[:4], value.offset, _axes(value)) for value in (first, second)]
    return places[0] == places[1]


def is_contiguous(value: Value) -> bool:
    step = 1
    for size, stride in reversed(_axes(value)):
        if stride != step:
            return False
        step *= size
    return True


def columns(value: Value, first: int, count: int) -> Value:
    """A slice along the last axis, which may reach past that axis's end."""
    offset = value.offset + first * value.strides[-1]
    return value._replace(sizes=(*value.sizes[:-1], count), offset=offset)


def viewed_alike(source: Value, whole: Value, view: Value) -> Value | None:
    """`source` as `view` shows `whole`, if that only reorders axes and keeps the last."""
    is_all = view.offset == whole.offset and sorted(_axes(view)) == sorted(_axes(whole))
    keeps_rows = (view.sizes[-1:], view.strides[-1:]) == (whole.sizes[-1:], whole.strides[-1:])
    if not (is_all and keeps_rows and view.dtype == whole.dtype and source.sizes == whole.sizes):
        return None
    strides = dict(zip(_axes(whole), _axes(source), strict=True))
    axes = zip(view.sizes, view.strides, strict=True)
    return source._replace(sizes=view.sizes, strides=tuple(strides.get(a, (1, 1))[1] for a in axes))


class Origins:
    """It sees through nothing that is ever changed in place. So an operand may be read later."""

    def __init__(self, recording: Recording) -> None:
        self._written = recording.written_buffers
        self._makers: dict[int, tuple[Call, Value]] = {}
        self.readers = collections.Counter([recording.result.buffer])  # by buffer
        for call in recording.calls:
            if not call.is_view:
                self.readers.update({value.buffer for value in call.operands})
                self.note(call)

    def note(self, call: Call) -> None:
        """Notes a call as the maker of its results, in place of any earlier one."""
        for value in filter(None, call.results):
            self._makers[value.buffer] = call, value

    def maker(self, value: Any) -> tuple[Call, Value] | None:
        """The call that filled its buffer, and the whole of that."""
        found = self._makers.get(value.buffer) if type(value) is Value else None
        touched = [operand.buffer for operand in (value, *found[0].operands)] if found else ()
        return found if self._written.isdisjoint(touched) else None

    def arguments(self, value: Any, name: str) -> tuple[Any, ...]:
        """Those of the op of torch that gave just this value, without keywords. Else none."""
        call, whole = self.maker(value) or (None, None)
        if not (call and whole and is_same(whole, value)):
            return ()
        is_plain = not call.kwargs or name == "_to_copy"
        return (
            call.args
            if is_plain and getattr(call.op, "__name__", "").startswith(f"{name}.")
            else ()
        )

    def either_way(self, value: Any, name: str) -> Iterator[tuple[Any, Any]]:
        """The operands of an op that commutes."""
        if len(operands := self.arguments(value, name)) == 2:
            yield from (operands, operands[::-1])

    def before_cast(self, value: Any) -> Value | None:
        return next(iter(self.arguments(value, "_to_copy")), None)

    def parts(self, value: Any) -> tuple[Value, ...]:
        """Those that were joined along its last axis."""
        joined = self.arguments(value, "cat")
        return joined[0] if joined[1:] and joined[1] in (-1, len(value.sizes) - 1) else ()

    def before_joining(self, value: Value) -> Value:
        """The same values where they lay before, if they are one part of a `cat`."""
        _, whole = self.maker(value) or (None, value)
        first = 0
        for part in self.parts(whole):
            if found := viewed_alike(part, columns(whole, first, part.sizes[-1]), value):
                return found
            first += part.sizes[-1]
        return value
