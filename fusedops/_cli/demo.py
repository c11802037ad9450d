"""The tables of `fusedops demo`. Each function says whether its results were right."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from fusedops._formats import samples
from fusedops._ops.product import linear
from fusedops._runtime import paths

from . import workloads

_row = "{:<20}{:<21}{:>10}{:>13}{:>10}  {:<11}{}".format


def _microseconds(call: Callable[[], object], device: str, calls: int) -> float:
    """Median wall time per call, with the GPU drained after each batch."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times[1:])


def _show(
    title: str, shape: Sequence[int], theirs: float, ours: float, verdict: str, path: str
) -> None:
    timings = (f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.1f}x")
    print(_row(title, " x ".join(map(str, shape)), *timings, verdict, path))


@torch.inference_mode()
def show_workloads(device: str) -> bool:
    large = (14336, 8192) if device == "cuda" else (4096, 8192)
    stacked = (16, large[0] // 16, large[1])
    cases: list[tuple[str, Callable[..., workloads.Workload], Sequence[int], Sequence[int]]] = [
        ("dequantize, axis 0", partial(workloads.dequantize, axis=0), (512, 1024), large),
        ("dequantize, axis 2", partial(workloads.dequantize, axis=2), (16, 32, 1024), stacked),
        ("scale", workloads.scale, (2048, 1024), large),
        ("chain", workloads.chain, (512, 256), large),
        ("graph", workloads.graph, (6, 14, 20, 2), workloads.large_graph_shape(device)),
    ]
    print(_row("workload", "shape", "eager us", "fusedops us", "speed-up", "bits", "path"))
    all_equal = True
    for title, make, small, big in cases:
        for shape in (small, big):
            work = make(shape, device)
            ran = paths.explain(work.op, *work.args)
            equal = workloads.same_bits(ran.result, work.eager(*work.args))
            all_equal &= equal
            calls = (20 if shape is small else 1) * (10 if device == "cuda" else 1)
            eager = _microseconds(partial(work.eager, *work.args), device, calls)
            ours = _microseconds(partial(work.op, *work.args), device, calls)
            _show(title, shape, eager, ours, "identical" if equal else "DIFFER", ran.path)
    return all_equal


@torch.inference_mode()
def show_linear(device: str) -> bool:
    shape, dtype = (28672, 8192) if device == "cuda" else (14336, 4096), torch.bfloat16
    print()
    print(
        _row("linear, 1 token", "weight", "dense us", "fusedops us", "speed-up", "values", "path")
    )
    x, all_close = torch.randn(1, shape[1], dtype=dtype, device=device), True
    for name in ("Q4_K", "Q6_K", "nf4", "gptq4", "int8"):
        weight = samples.WEIGHTS[name](shape, device)
        dense, ran = weight.dequantize(dtype), paths.explain(linear, x, weight)
        expected = F.linear(x, dense).float()
        is_close = bool((ran.result - expected).norm() <= expected.norm() / 100)
        all_close &= is_close
        calls = 20 if device == "cuda" else 1
        theirs = _microseconds(partial(F.linear, x, dense), device, calls)
        ours = _microseconds(partial(linear, x, weight), device, calls)
        _show(name, shape, theirs, ours, "close" if is_close else "DIFFER", ran.path)
    return all_close
