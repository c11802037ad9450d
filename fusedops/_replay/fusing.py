"""Gives each run of small ops to the fuser, which makes one kernel of it.

Calls that can be fused are held back until another call needs one of them. Every buffer keeps its
recorded layout, so the calls around a kernel stay as they are.
"""

from __future__ import annotations

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.fuser import FuseError
from fusedops.fuser._function import BoundKernel

from .calls import Call, Recording, Value, map_values
from .pruning import needed_for
from .spellings import SPELLINGS


def _layout_of(value: Value) -> tuple[Any, ...]:
    """What a kernel depends on."""
    return value.dtype, value.device, value.sizes, value.strides


class _Local(int):
    """The number of a value within a run: the inputs from -1 downwards, and results from 0 up."""

    def __repr__(self) -> str:
        return f"v{int(self)}"


class _Run(NamedTuple):
    """Calls without their buffers, so that the same run in another layer looks the same."""

    inputs: list[Value]
    steps: list[tuple[str, Any, Any, torch.dtype | None]]  # the last: what to store its result as
    outputs: list[_Local]

    @classmethod
    def of(cls, calls: list[Call], outputs: list[Value]) -> _Run:
        run, count = cls([], [], []), 0
        numbers: dict[Value, _Local] = {}

        def local(value: Value) -> _Local:
            if value not in numbers:
                run.inputs.append(value)
                numbers[value] = _Local(-len(run.inputs))
            return numbers[value]

        for call in calls:
            args, kwargs = map_values(local, (call.args, call.kwargs))
            name = call.name.removesuffix("_")
            run.steps.append((name, args, kwargs, call.writes[0].dtype if call.writes else None))
            for value in call.outputs:
                numbers[value], count = _Local(count), count + 1
        run.outputs.extend(map(local, outputs))
        return run

    @property
    def key(self) -> Any:
        # As text, since 1, 1.0 and True are equal.
        return repr((self.steps, self.outputs)), *map(_layout_of, self.inputs)

    def evaluate(self, *inputs: Any) -> tuple[Any, ...]:
        results: list[Any] = []

        def tensor_of(number: _Local) -> Any:
            return results[number] if number >= 0 else inputs[-1 - number]

        for name, args, kwargs, dtype in self.steps:
            args, kwargs = map_values(tensor_of, (args, kwargs), _Local)
            returned = SPELLINGS[name](*args, **dict(kwargs))
            returned = returned.to(dtype) if dtype else returned
            results.extend(returned if isinstance(returned, tuple) else [returned])
        return tuple(map(tensor_of, self.outputs))


def _example(value: Value) -> Tensor:
    return torch.empty_strided(value.sizes, value.strides, dtype=value.dtype, device=value.device)


def _addresses_alike(value: Value, dtype: torch.dtype, sizes: Any, strides: Any) -> bool:
    steps = zip(value.sizes, value.strides, strides, strict=False)
    is_like = (value.dtype, value.sizes, value.offset) == (dtype, tuple(sizes), 0)
    return is_like and all(size == 1 or recorded == made for size, recorded, made in steps)


class _Fuser:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._kernels: dict[Any, BoundKernel | None] = {}
        self._verdicts: dict[Any, bool] = {}
        # What fills each of the recording's temporary buffers.
        self._wholes = {
            value.buffer: value
            for call in recording.calls
            for value in call.results
            if value is not None and not call.is_view
        }

    def _fused(self, calls: list[Call], outputs: list[Value]) -> Call | None:
        run = _Run.of(calls, outputs)
        if (key := run.key) not in self._kernels:
            try:
                self._kernels[key] = BoundKernel(run.evaluate, [*map(_example, run.inputs)])
            except (FuseError, TypeError):  # torch raises TypeError for unfit arguments
                self._kernels[key] = None
        if (kernel := self._kernels[key]) is None:
            return None
        pairs = list(zip(outputs, kernel.layouts, strict=True))
        if not all(_addresses_alike(value, *layout) for value, layout in pairs):
            return None
        results = [value._replace(strides=layout[2]) for value, layout in pairs]
        return Call.of(kernel, run.inputs, results)

    def _can_fuse(self, call: Call) -> bool:
        """A call in place can, if it overwrites the whole of a temporary."""
        device, made = self._recording.result.device, call.outputs
        if call.name.removesuffix("_") not in SPELLINGS or not call.operands:
            return False
        if call.writes and call.writes != (self._wholes.get(call.operands[0].buffer),):
            return False
        if call.is_view:
            return True
        key = call.op, repr(map_values(_layout_of, (call.args, call.kwargs, tuple(made))))
        if key not in self._verdicts:
            is_local = all(value.device == device for value in made)
            self._verdicts[key] = is_local and bool(self._fused([call], made))
        return self._verdicts[key]

    def _in_runs(self) -> list[Call | list[Call]]:
        """The calls in their new order, with a list for each run. Other views need no call."""
        ordered: list[Call | list[Call]] = []
        held: list[Call] = []
        known: dict[int, set[Value]] = {}  # by buffer that `held` fills, the views that it has
        read: set[int] = set()

        def release() -> None:
            ordered.append(held.copy())
            for collection in (held, known, read):
                collection.clear()

        for call in self._recording.calls:
            waiting = [value for value in call.operands if value.buffer in known]
            can_join = all(value in known[value.buffer] for value in waiting)
            if call.is_view:
                if waiting and can_join and self._can_fuse(call):
                    held.append(call)
                    known[waiting[0].buffer].update(call.outputs)
            elif self._can_fuse(call):
                if not can_join:
                    release()
                held.append(call)
                read.update([value.buffer for value in call.operands])
                known.update({value.buffer: {value} for value in call.outputs})
            else:
                if waiting or any(value.buffer in read for value in call.writes):
                    release()
                ordered.append(call)
        release()
        return ordered

    def _kernels_for(self, run: list[Call], read_later: set[int]) -> list[Call]:
        """One, if the fuser takes the whole run. Else its halves are tried."""
        changed = dict.fromkeys(buffer for call in run for buffer in call.changed_buffers)
        outputs = [self._wholes[buffer] for buffer in changed if buffer in read_later]
        run = needed_for(run, read_later.intersection(changed))
        computing = [call for call in run if not call.is_view]
        # On a CPU a kernel saves a return to Python, even for one call.
        least = 1 if self._recording.result.device.type == "cpu" else 2
        if len(computing) >= least and (fused := self._fused(run, outputs)):
            return [fused]
        if len(computing) < 2:
            return computing
        middle = run.index(computing[len(computing) // 2])
        second = self._kernels_for(_self_contained(run[middle:]), read_later)
        read = {value.buffer for call in second for value in call.operands}
        return self._kernels_for(run[:middle], read_later | read) + second

    def calls(self) -> list[Call]:
        calls: list[Call] = []
        read_later = {self._recording.result.buffer}
        for item in reversed(self._in_runs()):
            made = self._kernels_for(item, read_later) if isinstance(item, list) else [item]
            calls += reversed(made)
            read_later.update([value.buffer for call in made for value in call.operands])
        return calls[::-1]


def _self_contained(run: list[Call]) -> list[Call]:
    """Without the views of buffers that were filled before it. Those become its inputs."""
    filled: set[int] = set()
    kept = []
    for call in run:
        filled.update(call.changed_buffers)
        if not call.is_view or call.operands[0].buffer in filled:
            kept.append(call)
    return kept


def with_fused_runs(recording: Recording) -> Recording:
    calls = _Fuser(recording).calls()
    if recording.result.device.type == "cuda":
        # A kernel is compiled at its first call, and most of that needs no GIL.
        kernels = {call.op: call.args for call in calls if isinstance(call.op, BoundKernel)}
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda kernel: kernel(*map(_example, kernels[kernel])), kernels))
    return dataclasses.replace(recording, calls=calls)
