"""Write an image of every listed variant to FOLDER/sm_NN/. The build runs this."""

from __future__ import annotations

import argparse
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from .tiles import tile_of
from .variants import ARCHITECTURES, PRECOMPILED, Variant, name_of

_NEWEST_SOURCE = 90  # no kernel uses a later instruction, so later GPUs get the same PTX


def _write_images(folder: Path, variant: Variant, architectures: list[int]) -> None:
    from .compiler import compile_kernel, image_of, reassemble
    from .signatures import signature_of

    tile, shared = tile_of(variant), None
    for architecture in sorted(architectures):
        signature = signature_of(variant, tile, architecture)
        kernel = shared and reassemble(shared, tile, architecture)
        kernel = kernel or compile_kernel(signature, tile, architecture)
        if architecture == _NEWEST_SOURCE:
            shared = kernel
        path = folder / f"sm_{architecture}" / name_of(variant)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(image_of(kernel, signature, tile))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--architectures", type=int, nargs="*", default=ARCHITECTURES)
    options = parser.parse_args()
    shutil.rmtree(options.folder, ignore_errors=True)
    options.folder.mkdir(parents=True)
    workers = min(len(os.sched_getaffinity(0)), 16)
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(workers) as pool:
        # Line information would double the size and record the build's paths.
        os.environ.update(
            TRITON_CACHE_DIR=cache, TRITON_DISABLE_LINE_INFO="1", TRITON_INTERPRET="0"
        )
        jobs = [
            pool.submit(_write_images, options.folder, variant, options.architectures)
            for variant in PRECOMPILED
            if options.architectures
        ]
        try:
            for job in jobs:
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
