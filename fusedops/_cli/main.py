"""The `fusedops` command."""

from __future__ import annotations

import argparse
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from fusedops._ops.registry import OPS
from fusedops._runtime import disk_cache, jit, native, paths
from fusedops._version import __version__

from . import workloads


def _devices() -> Iterator[tuple[str, str]]:
    threads = torch.get_num_threads()
    yield "cpu", f"{platform.machine()}, {paths.best_cpu_path()} kernels, {threads} threads"
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        target = (
            "ROCm, served by the reference" if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        )
        yield f"cuda:{index}", f"{gpu.name}, {target}"


def _info(list_kernels: bool) -> int:
    folders = sorted(native.KERNEL_FOLDER.glob("sm_*"), key=lambda folder: int(folder.name[3:]))
    counts = [f"{folder.name} ({len(list(folder.iterdir()))})" for folder in folders]
    for label, value in [
        ("fusedops", __version__),
        ("torch", torch.__version__),
        ("triton", jit.triton_version()),
        ("python", platform.python_version()),
        *_devices(),
        ("ops", ", ".join(sorted(OPS))),
        ("precompiled", ", ".join(counts) or "none"),
        ("jit cache", str(disk_cache.folder())),
        ("path", paths.forced_path()),
    ]:
        print(f"{label:<13}{value}")
    if list_kernels:
        print("", *sorted({file.name for folder in folders for file in folder.iterdir()}), sep="\n")
    return 0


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


@torch.inference_mode()
def _demo(device: str) -> int:
    large = (14336, 8192) if device == "cuda" else (4096, 8192)
    stacked = (16, large[0] // 16, large[1])
    cases: list[tuple[str, Callable[..., workloads.Workload], Sequence[int], Sequence[int]]] = [
        ("dequantize, axis 0", partial(workloads.dequantize, axis=0), (512, 1024), large),
        ("dequantize, axis 2", partial(workloads.dequantize, axis=2), (16, 32, 1024), stacked),
        ("scale", workloads.scale, (2048, 1024), large),
        ("chain", workloads.chain, (512, 256), large),
        ("graph", workloads.graph, (6, 14, 20, 2), workloads.large_graph_shape(device)),
    ]
    name = device if device == "cpu" else f"cuda:{torch.cuda.current_device()}"
    print(f"fusedops {__version__} on {name}: {dict(_devices())[name]}\n")
    row = "{:<20}{:<21}{:>10}{:>13}{:>10}  {:<11}{}".format
    print(row("workload", "shape", "eager us", "fusedops us", "speed-up", "bits", "path"))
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
            timings = (f"{eager:.1f}", f"{ours:.1f}", f"{eager / ours:.1f}x")
            size = " x ".join(map(str, shape))
            print(row(title, size, *timings, "identical" if equal else "DIFFER", ran.path))
    return 0 if all_equal else 1


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(arguments)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
        print("fusedops: the output was closed before its end", file=sys.stderr)
    except RuntimeError as error:  # such as a forced path that cannot run here
        print(f"fusedops: {error}", file=sys.stderr)
    return 1


def _run(arguments: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="fusedops", description="Prebuilt fused PyTorch ops.")
    parser.add_argument("--version", action="version", version=f"fusedops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    info = commands.add_parser("info", help="print versions, devices and kernels")
    info.add_argument("--kernels", action="store_true", help="list every precompiled variant")
    demo = commands.add_parser("demo", help="check and time the reference workloads against eager")
    demo.add_argument("--device", choices=("cpu", "cuda"), help="default: the best one present")
    options = parser.parse_args(arguments)
    if options.command == "info":
        return _info(options.kernels)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no CUDA device")
    return _demo(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
