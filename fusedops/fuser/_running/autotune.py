"""Times the candidate tiles of a GPU kernel, and remembers the winner on disk."""

from __future__ import annotations

import statistics
from typing import Any

import torch

from fusedops._runtime import disk_cache
from fusedops._runtime.paths import forced_path

from .._scheduling.loops import CANDIDATES, schedule
from .kernel import Kernel

_FEWEST_ELEMENTS = 1 << 20  # below this, timings show only the cost of a launch
_choices: dict[str, bytes] = {}  # for when the disk cannot keep them


def _milliseconds(kernel: Kernel, arguments: tuple[Any, ...]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    kernel._run(*arguments)
    torch.cuda._sleep(1_000_000)  # lets the launches queue up, so that no gap is timed
    for event in events:
        kernel._run(*arguments)
        event.record()
    events[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def tuned(kernel: Kernel, arguments: tuple[Any, ...]) -> Kernel:
    """The same graph with its best tile. One choice serves every size."""
    graph, device = kernel.schedule.graph, kernel.schedule.device
    if device.type != "cuda" or torch.version.hip or forced_path() == "reference":
        return kernel
    key = f"{kernel.source} {torch.cuda.get_device_name(device)} {CANDIDATES}"
    entry = disk_cache.entry_path("tile", key.encode())
    choice = _choices.get(key) or disk_cache.read(entry)
    if choice is None:
        elements = sum(loop.count for loop in kernel.schedule._loops)
        with torch.cuda.device(device):
            if elements < _FEWEST_ELEMENTS or torch.cuda.is_current_stream_capturing():
                return kernel
            times = [_milliseconds(Kernel(schedule(graph, tile)), arguments) for tile in CANDIDATES]
        choice = bytes([times.index(min(times))])
        disk_cache.write(entry, choice)
    _choices[key] = choice
    return Kernel(schedule(graph, CANDIDATES[choice[0]]))
