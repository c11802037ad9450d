"""Write an image of every listed variant to FOLDER/sm_NN/. The build runs this."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .facts.kernels.row import KERNELS, Tile, Variant
from .facts.variants import ARCHITECTURES, PRECOMPILED, name_of
from .tiles import tile_of

# Triton's own ptxas may be CUDA 13's, whose binaries a CUDA 12 driver refuses.
_ASSEMBLER = "nvidia-cuda-nvcc-cu12"
_TESTED_TRITONS = ("3.6", "3.7", "3.8", "3.9")  # pyproject.toml has the same bounds


def _check_triton() -> None:
    """For a build without isolation, in which pip applies no bounds."""
    version = importlib.metadata.version("triton")
    if ".".join(version.split(".")[:2]) not in _TESTED_TRITONS:
        raise SystemExit(
            f"The kernels were tested with Triton {', '.join(_TESTED_TRITONS)}, but this is "
            f"{version}. Build without --no-build-isolation, or with FUSEDOPS_ARCHITECTURES empty."
        )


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

    row = KERNELS[type(variant)]
    tools = (compiler, triton.__version__, importlib.metadata.version(_ASSEMBLER))
    compiled: dict[tuple[Tile, int], compiler.Compiled] = {}
    for architecture in (number for number in architectures if number in row.architectures):
        tile, source = tile_of(variant, architecture), min(architecture, row.newest_ptx)
        signature = signature_of(variant, tile, source)
        inputs = fingerprint((signature, tile, architecture, *tools), set())
        cached = cache / hashlib.sha256(inputs.encode()).hexdigest()[:32]
        if not cached.exists():
            if (tile, source) not in compiled:
                last_stage = "cubin" if source in architectures else "ptx"
                compiled[tile, source] = compiler.compile_kernel(
                    signature, tile, source, last_stage
                )
            kernel = compiled[tile, source]
            if source != architecture:
                kernel = compiler.reassemble(kernel, architecture, _ptxas())
            partial = cached.with_suffix(f".{os.getpid()}")
            partial.write_bytes(compiler.image_of(kernel, signature, tile))
            partial.replace(cached)
        (folder / f"sm_{architecture}").mkdir(exist_ok=True)
        shutil.copy(cached, folder / f"sm_{architecture}" / name_of(variant))


def binaries_for(gpus: list[str]) -> list[int]:
    """A binary runs on the later chips of its generation, and the loader looks for that one."""
    by_generation = {architecture // 10: architecture for architecture in ARCHITECTURES}
    found = set()
    for gpu in gpus:
        number = int(gpu) if gpu.isdecimal() else 0
        if number < by_generation.get(number // 10, number + 1):
            known = ", ".join(map(str, ARCHITECTURES))
            raise ValueError(f"{gpu} is none of {known}, nor a later chip of theirs, such as 86")
        found.add(by_generation[number // 10])
    return sorted(found)


def _of_this_machine() -> list[int]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    present = subprocess.run(query, capture_output=True, text=True).stdout.replace(".", "").split()
    found: set[int] = set()
    for gpu in present:
        with contextlib.suppress(ValueError):  # that GPU compiles its kernels as it needs them
            found.update(binaries_for([gpu]))
    return sorted(found)


def _one_of_each_kind() -> list[Variant]:
    """A kind is a kernel with one choice of its switches."""
    kinds = {}
    for variant in PRECOMPILED:
        kinds[(type(variant), *(field for field in variant if isinstance(field, bool)))] = variant
    return list(kinds.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="keeps images between builds")
    parser.add_argument("--architectures", nargs="*", default=ARCHITECTURES, help='or "native"')
    parser.add_argument("--one-of-each-kind", action="store_true")
    options = parser.parse_args()
    is_native = options.architectures == ["native"]
    try:
        asked = [*map(str, options.architectures)]
        architectures = _of_this_machine() if is_native else binaries_for(asked)
    except ValueError as error:
        parser.error(f"FUSEDOPS_ARCHITECTURES: {error}")
    if architectures:
        _check_triton()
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
