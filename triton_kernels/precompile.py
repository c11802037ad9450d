"""Write an image of every listed variant to FOLDER/sm_NN/. The build runs this."""

from __future__ import annotations

import argparse
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .facts.variants import (
    ARCHITECTURES,
    PRECOMPILED,
    Linear,
    LinearSingle,
    Variant,
    name_of,
    runs_on,
)
from .tiles import tile_of

# Triton's own ptxas may be CUDA 13's, whose binaries a CUDA 12 driver refuses.
_ASSEMBLER = "nvidia-cuda-nvcc-cu12"


def _ptxas() -> str:
    try:
        package = importlib.metadata.distribution(_ASSEMBLER)
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit("GPU kernels need ptxas: pip install -r requirements-build.txt") from None
    return str(package.locate_file("nvidia/cuda_nvcc/bin/ptxas"))


def _write_images(folder: Path, cache: Path, variant: Variant, architectures: list[int]) -> None:
    import triton

    from . import compiler
    from .fingerprint import fingerprint
    from .signatures import signature_of

    tile, shared = tile_of(variant), None
    tools = (compiler, triton.__version__, importlib.metadata.version(_ASSEMBLER))
    newest = 80 if isinstance(variant, Linear | LinearSingle) else 90  # later GPUs get the same PTX
    for architecture in sorted(own for own in architectures if runs_on(variant, own)):
        source = min(architecture, newest)
        signature = signature_of(variant, tile, source)
        inputs = fingerprint((signature, tile, architecture, *tools), set())
        cached = cache / hashlib.sha256(inputs.encode()).hexdigest()[:32]
        if not cached.exists():
            if source == newest:
                kernel = shared = shared or compiler.compile_kernel(signature, tile, source)
            else:
                kernel = compiler.compile_kernel(signature, tile, source)
            if source != architecture:
                kernel = compiler.reassemble(kernel, architecture, _ptxas())
            partial = cached.with_suffix(f".{os.getpid()}")
            partial.write_bytes(compiler.image_of(kernel, signature, tile))
            partial.replace(cached)
        (folder / f"sm_{architecture}").mkdir(exist_ok=True)
        shutil.copy(cached, folder / f"sm_{architecture}" / name_of(variant))


def _of_this_machine() -> list[int]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    present = subprocess.run(query, capture_output=True, text=True).stdout.replace(".", "").split()
    generations = {int(own) // 10 for own in present if own.isdigit()}
    return [own for own in ARCHITECTURES if own // 10 in generations]


def _one_of_each_kind() -> list[Variant]:
    """A kind is a kernel with one choice of its switches."""
    kinds = {}
    for variant in PRECOMPILED:
        kinds[(type(variant), *(own for own in variant if isinstance(own, bool)))] = variant
    return list(kinds.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="keeps images between builds")
    parser.add_argument("--architectures", nargs="*", default=ARCHITECTURES, help='or "native"')
    parser.add_argument("--one-of-each-kind", action="store_true")
    options = parser.parse_args()
    is_native = options.architectures == ["native"]
    architectures = _of_this_machine() if is_native else list(map(int, options.architectures))
    shutil.rmtree(options.folder, ignore_errors=True)
    for folder in (options.folder, options.cache):
        folder.mkdir(parents=True, exist_ok=True)
    workers = min(len(os.sched_getaffinity(0)), 16)
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(workers) as pool:
        # Line information would double the size and record the build's paths.
        os.environ.update(
            TRITON_CACHE_DIR=scratch, TRITON_DISABLE_LINE_INFO="1", TRITON_INTERPRET="0"
        )
        if architectures:
            os.environ.update(TRITON_PTXAS_PATH=_ptxas(), TRITON_PTXAS_BLACKWELL_PATH=_ptxas())
        jobs = [
            pool.submit(_write_images, options.folder, options.cache, variant, architectures)
            for variant in (_one_of_each_kind() if options.one_of_each_kind else PRECOMPILED)
            if architectures
        ]
        try:
            for job in jobs:
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
