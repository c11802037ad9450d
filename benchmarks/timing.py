"""Ways to time a call. Each `measure` function returns seconds per call."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable

import torch

Measure = Callable[[], float]


def wall_time(call: Callable[[], object], device: str, calls: int) -> Measure:
    """Back-to-back calls and one synchronization: what a program that makes them waits for."""

    def measure() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    measure()
    return measure


def graph_time(call: Callable[[], object], calls: int = 10) -> Measure:
    """GPU time alone: the calls are replayed from a CUDA graph, between two events."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def measure() -> float:
        graph.replay()  # keeps the GPU busy while the timed replay is submitted
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    return measure


def kernel_time(call: Callable[[], object], device: str) -> Measure:
    return graph_time(call) if device == "cuda" else wall_time(call, device, 1)


def settle(measure: Measure, seconds: float = 1.5) -> int:
    """Warms up, and returns how many rounds fit in that time.

    A virtual machine may give freed huge pages back to its host. For about a second after a large
    temporary is freed, new ones then cost ten times as much.
    """
    end, rounds = time.perf_counter() + seconds, 0
    while time.perf_counter() < end:
        measure()
        rounds += 1
    return min(rounds, 101)


def median(measure: Measure, rounds: int) -> float:
    return statistics.median(measure() for _ in range(rounds))


@functools.cache
def copy_rate(device: str) -> float:
    """Bytes read plus written per second by a large copy between existing buffers."""
    source = torch.rand(2**28 if device == "cuda" else 2**26, device=device)
    target = torch.zeros_like(source)
    # On a GPU, outside a graph: inside one a copy takes another, slower route.
    measure = wall_time(lambda: target.copy_(source), device, 20 if device == "cuda" else 1)
    return 2 * source.nbytes / median(measure, 9)
