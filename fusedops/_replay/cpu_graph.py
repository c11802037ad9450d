"""A recording on a CPU, in memory that is laid out once.

Our kernels go on a tape (csrc/core/tape.h), which C++ plays without the GIL. An op of torch cannot,
since its stable ABI has no way to pass a Scalar. Python calls it between two stretches of the tape.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops._runtime.native import library
from fusedops.fuser._function import BoundKernel

from .calls import Call, Recording, Value, map_values

# On a CPU these run no Python, so that C++ sees all that they do.
_NATIVE_OPS = {
    *(f"fusedops::{name}" for name in ("linear", "linear_experts", "linear_group", "embedding")),
    "_fusedops::attend_at",
}


def _bytes_spanned(value: Value) -> int:
    steps = zip(value.sizes, value.strides, strict=True)
    last = value.offset + sum((size - 1) * stride for size, stride in steps)
    return 0 if 0 in value.sizes else (last + 1) * value.dtype.itemsize


def _filled_once(recording: Recording) -> tuple[list[Call], Value]:
    """Its calls and its result. A kernel for ops in place fills a buffer anew: that is another."""
    numbers: dict[int, int] = {}
    unused = itertools.count(-1, -1)

    def renamed(value: Value) -> Value:
        return value._replace(buffer=numbers.get(value.buffer, value.buffer))

    calls = []
    for call in recording.calls:
        if not call.is_view:
            fields = ("args", "kwargs", "operands", "writes")
            read = {name: map_values(renamed, getattr(call, name)) for name in fields}
            numbers |= {value.buffer: next(unused) for value in call.results if value}
            calls.append(call._replace(**read, results=map_values(renamed, call.results)))
    return calls, renamed(recording.result)


def _reads_values(call: Call) -> bool:
    is_blank = not isinstance(call.op, BoundKernel) and call.name.startswith("aten::new_")
    return bool(call.operands) and not is_blank


def _lay_out(calls: list[Call], result: Value) -> dict[int, Tensor]:
    """Memory for each buffer that a call fills. It passes to a later one of the same size."""
    sizes: dict[int, int] = defaultdict(int)
    last_use: dict[int, int] = {}
    for at, values in enumerate([*((*call.operands, *call.outputs) for call in calls), [result]]):
        for value in values:
            sizes[value.buffer] = max(sizes[value.buffer], _bytes_spanned(value))
            last_use[value.buffer] = at
    memory: dict[int, Tensor] = {}
    free: dict[int, list[Tensor]] = defaultdict(list)
    for at, call in enumerate(calls):
        for buffer in [value.buffer for value in call.results if value is not None]:
            idle = free[sizes[buffer]]
            memory[buffer] = idle.pop() if idle else torch.empty(sizes[buffer], dtype=torch.uint8)
        for buffer in dict.fromkeys(value.buffer for value in (*call.operands, *call.outputs)):
            if last_use[buffer] == at and buffer in memory:
                free[sizes[buffer]].append(memory[buffer])
    return memory


class _BoundCall(NamedTuple):
    function: Callable[[], Any]
    targets: list[Tensor | None]
    returns_several: bool

    def made(self) -> list[tuple[Tensor, Tensor]]:
        """Calls the op. Each result comes with the tensor that is to hold it."""
        returned = self.function()
        pairs = zip(returned if self.returns_several else [returned], self.targets, strict=False)
        return [(result, target) for result, target in pairs if target is not None]

    def __call__(self) -> None:
        for result, target in self.made():
            target.copy_(result)


class _Stretch(NamedTuple):
    tape: ctypes.c_void_p
    begin: int
    end: int

    def __call__(self) -> None:
        if error := library.fusedops_play_tape(*self):
            raise RuntimeError(error.decode())


def _lies_in(result: Tensor, target: Tensor) -> bool:
    steps = zip(target.shape, target.stride(), result.stride(), strict=True)
    is_alike = all(size == 1 or wanted == given for size, wanted, given in steps)
    return not target.numel() or (is_alike and result.data_ptr() == target.data_ptr())


class CpuGraph:
    """Each call repeats the recording on `inputs`, and gives the same tensor with new values."""

    def __init__(self, recording: Recording, inputs: Sequence[Tensor]) -> None:
        """Also runs the recording once, so that the tape can note its kernels."""
        self._tape, self._length = ctypes.c_void_p(library.fusedops_new_tape()), 0
        weakref.finalize(self, library.fusedops_delete_tape, self._tape).atexit = False
        self._steps: list[_BoundCall | _Stretch] = []
        self._recording = recording  # with `_tensors`, it keeps alive what the tape reads
        calls, result = _filled_once(recording)
        calls.sort(key=_reads_values)  # the others come first, where they do not cut the tape
        with torch.inference_mode(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            given = dict(zip(recording.inputs, inputs, strict=True))
            given |= recording.captured | recording.literals
            self._tensors = {value: tensor.detach() for value, tensor in given.items()}
            self._memory = {value.buffer: tensor for value, tensor in self._tensors.items()}
            self._memory |= _lay_out(calls, result)
            for call in calls:
                self._add(call)
            self._result = self._tensor_of(result)

    def _tensor_of(self, value: Value) -> Tensor:
        if value not in self._tensors:
            self._tensors[value] = value.within(self._memory[value.buffer])
        return self._tensors[value]

    def _add(self, call: Call) -> None:
        args, kwargs = map_values(self._tensor_of, (call.args, call.kwargs))
        function = functools.partial(getattr(call.op, "_op", call.op), *args, **dict(kwargs))
        targets = [value and self._tensor_of(value) for value in call.results]
        bound, begin = _BoundCall(function, targets, call.returns_several), self._length
        is_kernel = isinstance(call.op, BoundKernel)
        if not call.op.reads_on_host if is_kernel else call.name in _NATIVE_OPS:
            self._run_on_tape(bound)
        else:
            bound()
        if self._length == begin:
            self._steps.append(bound)
            return
        if self._steps and isinstance(last := self._steps[-1], _Stretch):
            begin = last.begin
            self._steps.pop()
        self._steps.append(_Stretch(self._tape, begin, self._length))

    def _run_on_tape(self, bound: _BoundCall) -> None:
        places = [
            (target.data_ptr(), target.nbytes)
            for target in bound.targets
            if target is not None and target.numel()
        ]
        words, is_in_place = torch.tensor(places, dtype=torch.int64), False
        try:
            library.fusedops_begin_call(self._tape, words.data_ptr(), len(places))
            made = bound.made()
            is_in_place = all(_lies_in(*pair) for pair in made)
        finally:
            self._length = library.fusedops_end_call(self._tape, is_in_place)
        if not is_in_place:  # a result may lie where another has to go
            for result, target in [(result.clone(), target) for result, target in made]:
                target.copy_(result)

    @property
    def python_calls(self) -> int:
        return sum(isinstance(step, _BoundCall) for step in self._steps)

    def __call__(self) -> Tensor:
        # Autocast's casts are in the recording.
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for step in self._steps:
                step()
        return self._result
