"""Write an image of every listed variant to FOLDER/sm_NN/. The build runs this."""

from __future__ import annotations

import argparse
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

from .tiles import tile_of
from .variants import ARCHITECTURES, PRECOMPILED, Variant, name_of


def _write_image(folder: Path, variant: Variant, architecture: int) -> None:
    from .compiler import compile_image
    from .signatures import signature_of

    path = folder / f"sm_{architecture}" / name_of(variant)
    path.parent.mkdir(exist_ok=True)
    tile = tile_of(variant)
    path.write_bytes(compile_image(signature_of(variant, tile, architecture), tile, architecture))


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
            pool.submit(_write_image, options.folder, variant, architecture)
            for variant, architecture in product(PRECOMPILED, options.architectures)
        ]
        try:
            for job in jobs:
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
