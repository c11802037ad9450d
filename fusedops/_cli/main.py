"""The `fusedops` command."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from collections.abc import Iterator, Sequence

import torch

from fusedops._ops.registry import OPS
from fusedops._runtime import disk_cache, jit, native, paths
from fusedops._version import __version__

from . import demo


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


def _demo(device: str) -> int:
    name = device if device == "cpu" else f"cuda:{torch.cuda.current_device()}"
    print(f"fusedops {__version__} on {name}: {dict(_devices())[name]}\n")
    are_right = [demo.show_workloads(device), demo.show_linear(device)]
    return 0 if all(are_right) else 1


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
    show = commands.add_parser("demo", help="check and time the reference workloads against eager")
    show.add_argument("--device", choices=("cpu", "cuda"), help="default: the best one present")
    options = parser.parse_args(arguments)
    if options.command == "info":
        return _info(options.kernels)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no CUDA device")
    return _demo(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
