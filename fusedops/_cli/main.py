"""The `fusedops` command."""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fusedops._export.gguf_types import FILE_TYPES
from fusedops._ops.registry import OPS
from fusedops._runtime import disk_cache, jit, native, paths
from fusedops._version import __version__

from . import chat, comparison, conversion, demo, inspection, quantizing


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


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """`kill` then cleans up, as Ctrl-C does. Only the main thread may handle signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        try:
            with _interruptible():
                return _run(arguments)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
        print("fusedops: the output was closed before its end", file=sys.stderr)
    except KeyboardInterrupt:
        print("fusedops: interrupted", file=sys.stderr)
        return 130
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"fusedops: {inspection.printable(str(error))}", file=sys.stderr)
    return 1


def _megabytes(text: str) -> int:
    try:
        if 0 < (size := float(text) * 1e6) < 2**63:
            return int(size)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is no positive number of megabytes")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is no positive whole number")
    return int(text)


def _port(text: str) -> int:
    if (port := _count(text)) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is no port")
    return port


_MODEL = "a file, a folder, a name on the Hub, or NAME:FILE.gguf"


def _add_using(commands: Any) -> None:
    run = commands.add_parser("run", help="answer a prompt with a model, or chat without one")
    run.add_argument("model", help=_MODEL)
    run.add_argument("prompt", nargs="?")
    run.add_argument("--format", help="quantize a dense model as it loads, such as to Q4_K or nf4")
    run.add_argument(
        "--max-tokens", type=_count, default=1024, metavar="N", help="of an answer; default: 1024"
    )
    serve = commands.add_parser("serve", help="serve a model with OpenAI's API")
    serve.add_argument("model", help=_MODEL)
    serve.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    serve.add_argument("--port", type=_port, default=8000, help="default: 8000")


def _add_writing(commands: Any) -> None:
    quantize = commands.add_parser(
        "quantize", help="write a model for llama.cpp, vLLM or transformers, or merge an adapter"
    )
    quantize.add_argument("source", help=_MODEL)
    quantize.add_argument("out", help="the folder or the .gguf file to write")
    quantize.add_argument(
        "--format",
        help=f"for a folder: {', '.join(quantizing.FOLDER_FORMATS)}. "
        f"For a GGUF file: {', '.join(FILE_TYPES)}",
    )
    quantize.add_argument("--adapter", metavar="LORA", help="a PEFT adapter to merge")
    importance = quantize.add_mutually_exclusive_group()
    importance.add_argument("--calibration", metavar="TEXT", help="a file to find what matters on")
    importance.add_argument("--imatrix", metavar="FILE", help="the same, as llama.cpp measured it")
    dense = commands.add_parser("convert", help="write a checkpoint as a dense transformers folder")
    dense.add_argument("path", help=_MODEL)
    dense.add_argument("out", help="the folder to write")
    dense.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="of the dequantized weights; default: the config's, else bfloat16",
    )
    for parser, size in ((quantize, "1000"), (dense, "2000")):
        parser.add_argument(
            "--shard-size", type=_megabytes, default=size, metavar="MB", help=f"default: {size}"
        )
        parser.add_argument("--overwrite", action="store_true", help="replace the model in OUT")


def _add_showing(commands: Any) -> None:
    compare = commands.add_parser("compare", help="measure how far two models' predictions differ")
    compare.add_argument("source", help=_MODEL)
    compare.add_argument("other")
    compare.add_argument("--text", required=True, help="a file")
    compare.add_argument("--tokens", type=_count, metavar="N", help="default: the whole text")
    look = commands.add_parser(
        "inspect", help="show a checkpoint's architecture, formats and sizes"
    )
    look.add_argument("path", help=_MODEL)
    look.add_argument("--layers", action="store_true", help="list each tensor's format")
    info = commands.add_parser("info", help="print versions, devices and kernels")
    info.add_argument("--kernels", action="store_true", help="list every precompiled variant")
    show = commands.add_parser("demo", help="check and time the reference workloads against eager")
    show.add_argument("--device", choices=("cpu", "cuda"), help="default: the best one present")


def _serve(options: argparse.Namespace) -> int:
    try:
        from . import serving
    except ImportError as error:
        raise ImportError(f"{error}: pip install 'fusedops[serve]'") from error
    return serving.serve(options.model, options.host, options.port)


def _run(arguments: Sequence[str] | None) -> int:
    purpose = "Runs, quantizes and exports language models in PyTorch, with their weights packed."
    parser = argparse.ArgumentParser(prog="fusedops", description=purpose)
    parser.add_argument("--version", action="version", version=f"fusedops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for add in (_add_using, _add_writing, _add_showing):
        add(commands)
    options = parser.parse_args(arguments)
    match options.command:
        case "run":
            return chat.run(options.model, options.prompt, options.format, options.max_tokens)
        case "serve":
            return _serve(options)
        case "quantize":
            return quantizing.quantize(options)
        case "convert":
            settings = options.dtype, options.shard_size, options.overwrite
            return conversion.convert(options.path, options.out, *settings)
        case "compare":
            return comparison.compare(options.source, options.other, options.text, options.tokens)
        case "inspect":
            return inspection.show(options.path, options.layers)
        case "info":
            return _info(options.kernels)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no CUDA device")
    return _demo(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
