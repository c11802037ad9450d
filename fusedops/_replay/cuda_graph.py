"""A function's launches as a CUDA graph, captured through the driver.

`torch.cuda.graph` would claim the device's random generator, so that another thread's sampling
raises during a capture, and every thread's after a failed one. A recording draws no random numbers.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_ulonglong, c_void_p
from typing import Any

import torch
from torch import Tensor

from fusedops._runtime.driver import RELAXED, check, driver, sparing_captures

_C: Any = torch._C
_capturing, _launching = threading.Lock(), threading.Lock()
_last_streams: dict[torch.device, torch.cuda.Stream] = {}


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for each stream.

    It is none of torch's few streams, which other threads may be given and would launch into.
    """
    handle, non_blocking = c_void_p(), 1
    check(driver().cuStreamCreate(byref(handle), non_blocking))
    return torch.cuda.ExternalStream(handle.value, device)


def can_capture(device: torch.device) -> bool:
    """A graph's memory has to come from torch's caching allocator, which may be switched off."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return torch.cuda.get_allocator_backend() == "native" and torch.cuda.memory_reserved(device) > 0


@contextlib.contextmanager
def _allocating_in(pool: Any, device: torch.device) -> Iterator[None]:
    """For the current stream. The pool keeps its memory until it is released as often."""
    _C._cuda_beginAllocateCurrentStreamToPool(device.index, pool)
    try:
        yield
    finally:
        _C._cuda_endAllocateToPool(device.index, pool)


@functools.cache
def _workspace_pool(device: torch.device) -> Any:
    return torch.cuda.graph_pool_handle()


def _reserve_workspaces(device: torch.device) -> None:
    """cuBLAS's, in memory that stays: `torch.compile` frees them while a graph may use them."""
    with _allocating_in(_workspace_pool(device), device):
        square = torch.empty(16, 16, dtype=torch.float16, device=device)
        torch.cuda.current_blas_handle()
        torch.addmm(square[0], square, square)


def _destroy(executable: c_void_p, device: torch.device, pool: Any) -> None:
    if executable:
        with sparing_captures():
            driver().cuGraphExecDestroy(executable)
    _C._cuda_releasePool(device.index, pool)


class CudaGraph:
    """Each call repeats `function()`, and gives the same tensor with new values."""

    def __init__(self, function: Callable[[], Tensor], device: torch.device) -> None:
        """Also runs `function` once, since libraries set themselves up at their first call."""
        self._device, self._executable = device, c_void_p()
        self._function = function  # keeps alive the tensors that the graph reads
        with _capturing, torch.cuda.device(device):
            with _launching:
                _last_streams.get(device, torch.cuda.current_stream()).synchronize()
                torch.cuda.current_stream().synchronize()  # also gives a new thread its context
                stream = _capture_stream(device)
                self._warm_up(stream)
            pool = torch.cuda.graph_pool_handle()
            with torch.cuda.stream(stream), _allocating_in(pool, device):
                weakref.finalize(self, _destroy, self._executable, device, pool).atexit = False
                self._result = self._capture(c_void_p(stream.cuda_stream))

    def _warm_up(self, stream: torch.cuda.Stream) -> None:
        try:
            with torch.cuda.stream(stream):
                _reserve_workspaces(self._device)
                self._function()
        finally:
            stream.synchronize()

    def _capture(self, stream: c_void_p) -> Tensor:
        graph = c_void_p()
        try:
            check(driver().cuStreamBeginCapture_v2(stream, RELAXED))
            result = self._function()
        finally:
            status = driver().cuStreamEndCapture(stream, byref(graph))
            if graph:
                flags = c_ulonglong(0)
                status = driver().cuGraphInstantiateWithFlags(byref(self._executable), graph, flags)
                driver().cuGraphDestroy(graph)
        check(status)
        return result

    def __call__(self) -> Tensor:
        with torch.cuda.device(self._device), _launching:
            # Graphs share cuBLAS's workspace, so one on another stream waits for those before it.
            stream = torch.cuda.current_stream()
            if (last := _last_streams.get(self._device, stream)) != stream:
                stream.wait_stream(last)
            _last_streams[self._device] = stream
            check(driver().cuGraphLaunch(self._executable, c_void_p(stream.cuda_stream)))
        return self._result
