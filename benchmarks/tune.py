"""Time every candidate tile on this GPU and record the winners. Rebuild afterwards to ship them.

Kernels are compiled by the JIT and launched by C++, exactly as a user's call would be.
"""

from __future__ import annotations

import argparse
import functools
import json
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import cases
import packed_cases
import timing
import torch

import fusedops
from fusedops.ops.parameters import block_counts
from fusedops.ops.samples import random_int8, random_scales
from fusedops.registry import bytes_moved
from fusedops.runtime import jit, native
from fusedops.triton_kernels import tiles, variants

ROWS, COLUMNS = cases.large_shape("cuda")
Problem = tuple[Callable[..., Any], tuple[Any, ...]]


def random_input(variant: variants.Variant, dtype: str, shape: tuple[int, int]) -> torch.Tensor:
    offset = variant.layout == "strided" or variants.gathers(variant)  # a misaligned start
    values = random_int8([shape[0] * shape[1] + offset], "cuda").to(getattr(torch, dtype))
    values = values[offset:].view(shape)
    return (
        values[:, : shape[1] - 2 | 1] if variant.layout == "strided" else values
    )  # odd, with gaps


def affine_problems(variant: variants.Affine) -> Iterator[Problem]:
    out = getattr(torch, variant.out)
    even, odd = (ROWS, COLUMNS), (ROWS - 1, COLUMNS - 1)
    shapes = {"straddling": [odd], "columns": [even, odd], "paired": [even, odd]}
    for size in shapes.get(variant.layout, [even]):
        x = random_input(variant, variant.x, size)
        shape = tuple(x.shape)
        if variant.layout == "paired":
            yield fusedops.scale_mul, (x, random_input(variant, variant.scale, shape), out)
            continue
        columns = variant.layout.endswith("columns")
        if x.dtype != torch.int8:
            scales = random_scales([shape[1]] if columns else [shape[0], 1], "cuda")
            yield fusedops.scale_mul, (x, scales, out)
            continue
        blocks = (
            [(shape[0], 1), (1, 128)] if columns else [(1, shape[1]), (1, 128), (1, 32), (128, 128)]
        )
        for block in blocks + [shape] * (variant.layout == "runs"):
            counts = block_counts(shape, block)
            q = x.view(shape[::-1]).T if columns and block == (1, 128) else x
            parameters = (random_scales(counts, "cuda").half(), random_int8(counts, "cuda"))
            yield fusedops.dequantize_per_block, (q, *parameters, block, out)


def quantize_problems(variant: variants.Quantize) -> Iterator[Problem]:
    odd = variant.layout == "straddling"
    x = random_input(variant, f"float{variant.x_bits}", (ROWS - odd, COLUMNS - odd))
    blocks = (
        [(ROWS, 1)] if variant.layout.endswith("columns") else [(1, COLUMNS), (1, 128), (1, 32)]
    )
    if variant.layout.startswith("wide"):
        blocks = blocks[:2] if variant.layout == "wide" else blocks[2:]
    if variant.layout == "runs" and variant.widths == (2, 1):  # or they would be wide
        blocks = [(1, 8 * 15), (1, 8 * 3)]
    for block in blocks:
        counts = block_counts(x.shape, block)
        scales = random_scales(counts, "cuda")
        scales = scales if variant.scale == "float32" else scales.half()
        parameters = (scales, random_int8(counts, "cuda"), block)
        yield (
            fusedops.quantize_per_block,
            (x, *parameters, getattr(torch, f"int{variant.out_bits}")),
        )


def dynamic_problems(variant: variants.Dynamic) -> Iterator[Problem]:
    if variant.layout == "resident":
        shape = (ROWS * COLUMNS // variant.span, variant.span)
        x = random_input(variant, f"float{variant.x_bits}", shape)
        for dtype in (torch.int8, torch.float8_e4m3fn):
            yield fusedops.quantize_dynamic, (x, [1, variant.span], dtype)
        if variant.span == 128 * 128:
            yield fusedops.quantize_dynamic, (x, [128, 128], torch.float8_e4m3fn)
    elif variant.layout == "columns":
        x = random_input(variant, f"float{variant.x_bits}", (ROWS, COLUMNS))
        yield fusedops.quantize_dynamic, (x, [{4: 8, 8: 32, 32: 128}[variant.span], 1], torch.int8)
    elif variant.layout in ("vectors", "along", "resident_along"):
        looping = {128: 1101, 1024: 8191, 8192: 53248}
        is_resident = variant.layout == "resident_along"
        width = max(2, variant.span * 3 // 4 | 1) if is_resident else looping[variant.span]
        x = random_input(variant, f"float{variant.x_bits}", (ROWS * COLUMNS // width, width))
        yield fusedops.quantize_dynamic, (x, [1, width], torch.int8)


def chain_problems(variant: variants.Chain) -> Iterator[Problem]:
    kind = "float" if variant.values.startswith("any") and variant.x_bits > 8 else "int"
    x = random_input(variant, f"{kind}{variant.x_bits}", (ROWS, COLUMNS))
    middle = "int64" if variant.values.endswith("64") else "int32"
    yield fusedops.cast_floordiv, (x, [3, 7], [middle, f"int{variant.out_bits}"])


@functools.cache
def _packed_variant(name: str) -> str:
    case = packed_cases.CASES[name]((256, 256), "cuda")
    with fusedops.force_path("auto"):
        return fusedops.explain(case.op, *case.args).variant


def packed_problems(variant: variants.Packed) -> Iterator[Problem]:
    for name, make in packed_cases.CASES.items():
        if _packed_variant(name) == variants.name_of(variant):
            case = make((ROWS, COLUMNS), "cuda")
            yield getattr(fusedops, f"dequantize_{case.format}"), case.args


PROBLEMS: dict[type, Callable[[Any], Iterator[Problem]]] = {
    variants.Affine: affine_problems,
    variants.Quantize: quantize_problems,
    variants.Dynamic: dynamic_problems,
    variants.Chain: chain_problems,
    variants.Packed: packed_problems,
}


def compile_ahead(variant: variants.Variant, tile: tiles.Tile, architecture: int) -> None:
    tiles.winners[tiles.tuning_key(variant)] = tile
    jit.image_of(variants.name_of(variant), architecture)


def floor_fraction(problem: Problem, variant: variants.Variant) -> float:
    op, args = problem
    ran = fusedops.explain(op, *args)
    if ran.variant != variants.name_of(variant):
        raise RuntimeError(f"a problem meant for {variants.name_of(variant)} ran {ran.variant}")
    seconds = timing.median(timing.graph_time(partial(op, *args, out=ran.result), calls=4), 3)
    return bytes_moved(args, ran.result) / timing.copy_rate("cuda") / seconds


def best_tile(variant: variants.Variant, candidates: list[tiles.Tile]) -> tiles.Tile:
    key = tiles.tuning_key(variant)
    problems, scores = list(PROBLEMS[type(variant)](variant)), {}
    if not problems or not candidates:
        return tiles.tile_of(variant)
    for tile in candidates:
        tiles.winners[key] = tile
        native.reset_kernels()
        fractions = [floor_fraction(problem, variant) for problem in problems]
        scores[tile] = statistics.harmonic_mean(fractions)
        print(
            f"{key:<28}{tuple(tile)!s:<12}", *(f"{value:6.1%}" for value in fractions), flush=True
        )
    tiles.winners[key] = max(scores, key=scores.__getitem__)
    return tiles.winners[key]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = Path(__file__).parent.parent / "triton_kernels/tiles.json"
    parser.add_argument("--output", type=Path, default=source)
    parser.add_argument("keys", nargs="*", default=[""], help="only keys that start like these")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("tuning needs a CUDA device")

    # The first variant of each key stands for the others.
    by_key = {tiles.tuning_key(variant): variant for variant in reversed(variants.PRECOMPILED)}
    candidates = {
        variant: tiles.candidates_of(variant)
        for key, variant in sorted(by_key.items())
        if key.startswith(tuple(options.keys))
    }
    major, minor = torch.cuda.get_device_capability()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        pairs = [(variant, tile) for variant, some in candidates.items() for tile in some]
        for job in [pool.submit(compile_ahead, *pair, 10 * major + minor) for pair in pairs]:
            job.result()

    with fusedops.force_path("jit"):
        for variant, some in candidates.items():
            print("winner:", best_tile(variant, some), flush=True)
    lines = [f"  {json.dumps(key)}: {list(tile)}" for key, tile in sorted(tiles.winners.items())]
    options.output.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
