"""From a recording to something that runs quickly."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops._runtime.paths import forced_path

from .absorbing import with_absorbed_neighbours
from .calls import NotReplayable, Recording
from .cpu_graph import CpuGraph
from .cuda_graph import CudaGraph, can_capture
from .fusing import with_fused_runs
from .grouping import with_grouped_products
from .program import Program
from .pruning import check_one_device, pruned
from .recorder import record, restoring


class Trial(NamedTuple):
    function: Callable[[], Tensor]
    inputs: Sequence[Tensor]  # which it reads
    placeholder: Tensor  # whose memory holds nothing that it may compute with


def _recorded(trial: Trial, watches_host: bool) -> tuple[Recording, Tensor]:
    recording, result = record(trial.function, trial.inputs, watches_host)
    recording = pruned(recording)
    if recording.reads(trial.placeholder):
        raise NotReplayable("it computes with a mask or a cache that grows")
    return recording, result


def record_twice(first: Trial, second: Trial) -> Recording:
    """The one recording that both trials give. They should differ in all that later calls may."""
    earlier, _ = _recorded(first, watches_host=True)
    recording, expected = _recorded(second, watches_host=False)
    if not recording.repeats(earlier):
        raise NotReplayable("its ops differ from one step to the next")
    check_one_device(recording)
    with restoring(recording.written_tensors(second.inputs)):
        is_complete = Program(recording)(*second.inputs).nan_to_num().equal(expected.nan_to_num())
    if not is_complete:
        raise NotReplayable("its ops alone give another result, so torch does not see all its work")
    return recording


class Replay:
    def __init__(self, recording: Recording) -> None:
        self.device = recording.result.device
        recording = with_grouped_products(recording)
        if self.device.type == "cuda":
            recording = with_absorbed_neighbours(recording)
        if self.device.type == "cpu" or importlib.util.find_spec("triton"):
            recording = with_fused_runs(recording)
        self.recording = recording
        self._captured = [*recording.captured.values()]
        self._addresses = [*map(Tensor.data_ptr, self._captured)]

    def is_stale(self) -> bool:
        """Whether a tensor that it reads has moved, as `share_memory` moves them."""
        return [*map(Tensor.data_ptr, self._captured)] != self._addresses

    def bound_to(self, inputs: Sequence[Tensor]) -> Callable[[], Tensor]:
        """A function on what these tensors then hold. Its next run may reuse the result."""
        with restoring(self.recording.written_tensors(inputs)):
            if self.device.type == "cpu":
                return CpuGraph(self.recording, inputs)
            run = functools.partial(Program(self.recording), *inputs)
            return CudaGraph(run, self.device) if can_capture(self.device) else run


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def modes(device: torch.device) -> tuple[object, ...]:
    """The settings of torch and of fusedops that a replay freezes."""
    precision = torch.backends.cuda.matmul.fp32_precision
    return autocast_dtype(device), torch.get_default_dtype(), precision, forced_path()
