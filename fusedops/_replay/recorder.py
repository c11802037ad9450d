"""Runs a function once, and notes the ops that it calls.

A recording freezes whatever Python decided. So anything that lets Python see a tensor's data ends
the attempt, before it is carried out.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fusedops._parameter.tensor import PackedTensor

from .calls import Call, NotReplayable, Recording, Value, values_in
from .spellings import KEPT_WHOLE

_aten = torch.ops.aten
_READS_ON_HOST = "it reads a tensor's data on the host ({})"
# Methods that reach the data without an op.
_HOST_METHODS = {"tolist", "numpy", "__array__", "__repr__", "__format__", "apply_", "map_"}
_ADDRESS_METHODS = {"data_ptr", "__dlpack__"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_INDEXING = {"aten::index", "aten::_unsafe_index"}
_RESHAPING = {"aten::resize_", "aten::resize_as_", "aten::set_"}


class _Traits(NamedTuple):
    """What an op's schema and tags say."""

    refusal: str | None
    written: list[tuple[int, str]]  # arguments, by place and name
    only_relabels: bool  # it changes a tensor's layout in place, and no data
    is_foreign: bool  # from another library, so it may have effects that its schema omits


@functools.cache
def _traits_of(op: Any) -> _Traits:
    name, tags, refusal = op._schema.name, op.tags, None
    returns_data = any("Tensor" not in str(result.type) for result in op._schema.returns)
    if torch.Tag.nondeterministic_seeded in tags:
        refusal = f"it may draw random numbers ({name})"
    elif torch.Tag.data_dependent_output in tags or returns_data:
        refusal = _READS_ON_HOST.format(name)
    elif name in _RESHAPING or (torch.Tag.dynamic_output_shape in tags and name not in _INDEXING):
        refusal = f"a tensor's size may depend on data ({name})"
    written = [
        (place, argument.name)
        for place, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    is_foreign = op.namespace not in ("aten", "fusedops", "_fusedops")
    return _Traits(refusal, written, torch.Tag.inplace_view in tags, is_foreign)


@functools.cache
def _is_composite(op: Any) -> bool:
    """Such an op could hide a read on the host, so the ops that it calls are recorded instead."""
    is_composite = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return is_composite and op._schema.name not in KEPT_WHOLE


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.captured: dict[Value, Tensor] = {}
        self.literals: dict[Value, Tensor] = {}
        self.refusal: str | None = None
        self.overwritten: list[tuple[Tensor, Tensor]] = []  # outside tensors, and what they held
        # Weak, so that the function's temporaries are freed as usual.
        self._buffers: Any = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._captured_buffers: set[int] = set()
        self.inputs = tuple(self._described(tensor, self._new_buffer(tensor)) for tensor in inputs)

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = reason  # in case the function catches the error
        raise NotReplayable(reason)

    def _new_buffer(self, tensor: Tensor) -> int:
        self._buffers[tensor.untyped_storage()] = buffer = next(self._numbers)
        return buffer

    def _buffer_of(self, tensor: Tensor) -> int | None:
        if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
            self.refuse("it uses a sparse or lazily conjugated tensor")
        return self._buffers.get(tensor.untyped_storage())

    @staticmethod
    def _described(tensor: Tensor, buffer: int) -> Value:
        layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return Value(buffer, tensor.dtype, tensor.device, *layout)  # type: ignore[arg-type]

    def operand(self, tensor: Tensor) -> Value:
        if (buffer := self._buffer_of(tensor)) is None:
            self._captured_buffers.add(buffer := self._new_buffer(tensor))
        value = self._described(tensor, buffer)
        if buffer in self._captured_buffers and value not in self.captured:
            self.captured[value] = tensor.detach()
        return value

    def _encoded(self, arguments: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(
            [
                self.operand(item)
                if isinstance(item, Tensor)
                else self._encoded(item)
                if isinstance(item, list | tuple)
                else item
                for item in arguments
            ]
        )

    def _note_literal(self, tensor: Tensor) -> Tensor:
        """As a copy of the literal, since the function may go on to change it."""
        literal = tensor.clone()
        source = self._described(literal, self._new_buffer(literal))
        self.literals[source] = literal
        result = literal.clone()
        made = self._described(result, self._new_buffer(result))
        self.calls.append(Call(_aten.clone.default, (source,), (), (source,), (made,)))
        return result

    def _writes_of(self, traits: _Traits, args: Any, kwargs: Any) -> list[Value]:
        writes = []
        for place, name in traits.written:
            given = args[place] if place < len(args) else kwargs.get(name)
            for tensor in given if isinstance(given, list | tuple) else [given]:
                if tensor is None:
                    continue
                writes.append(value := self.operand(tensor))
                if value.buffer < len(self.inputs) or value.buffer in self._captured_buffers:
                    self.overwritten.append((tensor.detach(), tensor.clone()))
        return writes

    def _results_of(self, op: Any, returned: Any, writes: list[Value]) -> tuple[Any, bool]:
        """The op's results, and whether they are views."""
        tensors = returned if isinstance(returned, list | tuple) else [returned]
        results: list[Value | None] = []
        is_view = False
        for tensor in tensors:
            if not isinstance(tensor, Tensor | None):
                self.refuse(f"{op._schema.name} returns nested lists")
            if tensor is None:
                results.append(None)
            elif (buffer := self._buffer_of(tensor)) is None:
                results.append(self._described(tensor, self._new_buffer(tensor)))
            elif not writes and op.namespace == "aten":
                results.append(self._described(tensor, buffer))
                is_view = True
            elif self._described(tensor, buffer) in writes:
                results.append(None)
            else:
                self.refuse(f"{op._schema.name} returns an argument, or changes the size of one")
        return tuple(results), is_view

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if PackedTensor in types:
            return NotImplemented  # the ops that it calls come here in turn
        for kind in types:
            if kind not in (Tensor, torch.nn.Parameter):
                self.refuse(f"it computes with a {kind.__name__}")
        if _is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op is _aten.lift_fresh.default:
            return self._note_literal(args[0])
        traits = _traits_of(op)
        if traits.refusal:
            self.refuse(traits.refusal)
        if op._schema.name in _INDEXING and any(
            index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
        ):
            self.refuse("a tensor's size depends on data (indexing by a mask)")
        if traits.only_relabels:
            self.operand(args[0])
            return op(*args, **kwargs)

        encoded, keywords = self._encoded(args), self._encoded(kwargs.items())
        operands = tuple(values_in(encoded + keywords))
        writes = self._writes_of(traits, args, kwargs)
        returned = op(*args, **kwargs)
        results, is_view = self._results_of(op, returned, writes)
        if traits.is_foreign:
            writes += [value for value in operands if value.buffer not in self._captured_buffers]
        if not (is_view and results == operands):
            several = isinstance(returned, list | tuple)
            self.calls.append(
                Call(op, encoded, keywords, operands, results, several, tuple(writes), is_view)
            )
        return returned


class _HostWatcher(TorchFunctionMode):
    """Sees the ways to a tensor's data that call no op."""

    def __init__(self, recorder: _Recorder) -> None:
        self._refuse = recorder.refuse

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _HOST_METHODS or (name in _FROM_LISTS and any(map(_lists_a_tensor, args))):
            self._refuse(_READS_ON_HOST.format(name))
        if name in _ADDRESS_METHODS:
            self._refuse("it takes a tensor's address, as a kernel that torch does not see would")
        return function(*args, **(kwargs or {}))


def _lists_a_tensor(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(item, Tensor) or _lists_a_tensor(item) for item in value
    )


def record(
    function: Callable[[], Tensor], inputs: Sequence[Tensor], watches_host: bool
) -> tuple[Recording, Tensor]:
    """The recording of `function()`, and its result. What it wrote to is restored.

    Each input must have a storage to itself. Watching for methods such as `tolist` takes a third of
    the time, which a second recording of the same function can save.
    """
    recorder = _Recorder(inputs)
    watcher = _HostWatcher(recorder) if watches_host else contextlib.nullcontext()
    with torch.inference_mode(), _without_cached_casts():
        try:
            with watcher, recorder:
                result = function()
        except Exception:
            if not recorder.refusal:
                raise
        finally:
            for tensor, before in reversed(recorder.overwritten):
                tensor.copy_(before)
        if recorder.refusal:
            raise NotReplayable(recorder.refusal)
        value = recorder.operand(result)
    recording = Recording(
        recorder.inputs, recorder.calls, value, recorder.captured, recorder.literals
    )
    return recording, result


@contextlib.contextmanager
def _without_cached_casts() -> Iterator[None]:
    """A weight's cast that autocast has kept would be recorded in place of the weight."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


@contextlib.contextmanager
def restoring(tensors: Sequence[Tensor]) -> Iterator[None]:
    """For a trial run that must leave no trace in these."""
    saved = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        with torch.inference_mode():
            for tensor, before in zip(tensors, saved, strict=True):
                tensor.copy_(before)
