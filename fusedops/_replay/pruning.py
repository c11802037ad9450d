"""Takes out of a recording the calls that a replay need not make."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from torch import Tensor

from .calls import Call, NotReplayable, Recording, Value, map_values

_UNFILLED = ("aten::empty", "aten::new_empty")  # with their kin, such as `empty_like`


def needed_for(calls: list[Call], buffers: Iterable[int]) -> list[Call]:
    """The calls that bear on these buffers, and those that are made for their effect alone."""
    wanted, kept = set(buffers), []
    for call in reversed(calls):
        if call.is_view:
            is_needed = call.operands[0].buffer in wanted
        else:
            changed = call.changed_buffers
            is_needed = not changed or not wanted.isdisjoint(changed)
        if is_needed:
            kept.append(call)
            wanted.update([value.buffer for value in call.operands])
    return kept[::-1]


def _without_constant_calls(recording: Recording) -> Recording:
    """What follows from literals alone is worked out now. On a GPU, that spares uploads."""
    written, literals = recording.written_buffers, dict(recording.literals)
    memory = {value.buffer: tensor for value, tensor in literals.items()}

    def tensor_of(value: Value) -> Tensor:
        return value.within(memory[value.buffer])

    calls = []
    for call in recording.calls:
        made = call.changed_buffers
        is_final = made and written.isdisjoint(made) and call.op.namespace == "aten"
        if is_final and call.name.startswith(_UNFILLED):
            raise NotReplayable("it reads a tensor that no op has filled")
        if not is_final or any(value.buffer not in memory for value in call.operands):
            calls.append(call)
            continue
        args, kwargs = map_values(tensor_of, (call.args, call.kwargs))
        returned = call.op(*args, **dict(kwargs))
        tensors = returned if call.returns_several else [returned]
        for value, tensor in zip(call.results, tensors, strict=True):
            if value is not None:
                literals[value] = memory[value.buffer] = tensor
    return dataclasses.replace(recording, calls=calls, literals=literals)


def pruned(recording: Recording) -> Recording:
    lasting = [value.buffer for value in (*recording.inputs, *recording.captured)]
    # Only a write makes a call needed for a lasting buffer, and not a view of it.
    wanted = {recording.result.buffer, *recording.written_buffers.intersection(lasting)}
    recording = dataclasses.replace(recording, calls=needed_for(recording.calls, wanted))
    recording = _without_constant_calls(recording)

    read = {value for call in recording.calls if not call.is_view for value in call.operands}
    read.add(recording.result)
    buffers = {value.buffer for value in read}
    return dataclasses.replace(
        recording,
        captured={value: tensor for value, tensor in recording.captured.items() if value in read},
        literals={
            value: tensor for value, tensor in recording.literals.items() if value.buffer in buffers
        },
    )


def check_one_device(recording: Recording) -> None:
    """Only a literal may come from the host, since a CUDA graph freezes such a number."""
    numbers = {value.buffer for value in recording.literals if not value.sizes}
    devices = {
        value.device
        for call in recording.calls
        for value in (*call.operands, *call.results)
        if value is not None and value.buffer not in numbers and not call.is_view
    }
    if len(devices) > 1:
        raise NotReplayable(f"it works on several devices ({', '.join(sorted(map(str, devices)))})")
