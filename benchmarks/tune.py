"""Time every candidate tile on this GPU and record the winners. Rebuild afterwards to ship them.

Kernels are compiled by the JIT and launched by C++, exactly as a user's call would be.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import cases
import linear_cases
import packed_cases
import timing
import torch

import fusedops
from fusedops._core.samples import random_int8, random_scales
from fusedops._formats import samples
from fusedops._ops.parameters import block_counts
from fusedops._ops.registry import bytes_moved
from fusedops._runtime import jit, native
from fusedops._triton_kernels import tiles
from fusedops._triton_kernels.facts import variants
from fusedops._triton_kernels.facts.kernels.elementwise import (
    Chain,
    Columns,
    Looping,
    Paired,
    Resident,
    Runs,
)
from fusedops._triton_kernels.facts.kernels.products import PRODUCTS, Linear
from fusedops._triton_kernels.facts.kernels.row import KERNELS, Tile, Variant
from fusedops._triton_kernels.facts.kernels.weights import Decode, Encode

ROWS, COLUMNS = cases.large_shape("cuda")
Problem = tuple[Callable[..., Any], tuple[Any, ...]]


def random_input(variant: Any, dtype: str, shape: tuple[int, int]) -> torch.Tensor:
    is_strided = variant.lanes == 1 and isinstance(variant, Runs | Chain)
    offset = is_strided or not getattr(variant, "aligned", True)  # a misaligned start
    values = random_int8([shape[0] * shape[1] + offset], "cuda").to(getattr(torch, dtype))
    values = values[offset:].view(shape)
    return values[:, : shape[1] - 2 | 1] if is_strided else values  # odd, with gaps


def affine_problems(variant: Runs | Columns) -> Iterator[Problem]:
    by_column = isinstance(variant, Columns)
    odd = getattr(variant, "straddles", False)
    source = variant.x.replace("uint", "float") if variant.quantizes else variant.x
    x = random_input(variant, source, (ROWS - odd, COLUMNS - odd))
    lengths = [x.shape[1]] if odd else [COLUMNS, 128, 32]
    if variant.quantizes and (variant.x, variant.out, variant.lanes) == ("uint16", "uint8", 8):
        lengths = lengths if odd or variant.rank == 1 or not variant.aligned else [8 * 15, 8 * 3]
    for block in [(ROWS, 1)] if by_column else [(1, length) for length in lengths]:
        counts = block_counts(x.shape, block)
        scales = random_scales(counts, "cuda")
        scales = scales if variant.scale == "float32" else scales.half()
        parameters = (scales, random_int8(counts, "cuda"), block)
        if variant.quantizes:
            yield fusedops.quantize_per_block, (x, *parameters, getattr(torch, variant.out[1:]))
        elif x.itemsize == 1:
            yield fusedops.dequantize_per_block, (x, *parameters, getattr(torch, variant.out))
        elif 1 in counts:
            yield fusedops.scale_mul, (x, scales, getattr(torch, variant.out))


def paired_problems(variant: Paired) -> Iterator[Problem]:
    pair = (random_input(variant, dtype, (ROWS, COLUMNS)) for dtype in (variant.x, variant.scale))
    yield fusedops.scale_mul, tuple(pair)


def dynamic_problems(variant: Resident | Looping) -> Iterator[Problem]:
    source = variant.x.replace("uint", "float")
    if isinstance(variant, Resident):
        width = variant.span if variant.lanes > 1 else max(2, variant.span * 3 // 4 | 1)
    elif variant.scale_per_lane:
        x = random_input(variant, source, (ROWS, COLUMNS))
        yield fusedops.quantize_dynamic, (x, [{4: 8, 8: 32, 32: 128}[variant.span], 1], torch.int8)
        return
    elif (width := {128: 1101, 1024: 8191, 8192: 53248}.get(variant.span, 0)) == 0:
        return
    x = random_input(variant._replace(lanes=8), source, (ROWS * COLUMNS // width, width))
    for dtype in (torch.int8, torch.float8_e4m3fn):
        yield fusedops.quantize_dynamic, (x, [1, width], dtype)


def chain_problems(variant: Chain) -> Iterator[Problem]:
    kind = "float" if variant.values.startswith("any") and variant.x != "uint8" else "int"
    x = random_input(variant, variant.x.replace("uint", kind), (ROWS, COLUMNS))
    middle = "int64" if variant.values.endswith("64") else "int32"
    yield fusedops.cast_floordiv, (x, [3, 7], [middle, variant.out[1:]])


@functools.cache
def _packed_variant(name: str) -> str:
    case = packed_cases.CASES[name]((256, 256), "cuda")
    with fusedops.force_path("auto"):
        return fusedops.explain(case.op, *case.args).variant


def packed_problems(variant: Decode) -> Iterator[Problem]:
    for name, make in packed_cases.CASES.items():
        if _packed_variant(name) == variants.name_of(variant):
            case = make((ROWS, COLUMNS), "cuda")
            yield getattr(fusedops, f"dequantize_{case.format}"), case.args


@functools.cache
def _linear_variant(name: str, tokens: int, dtype: str) -> str:
    weight = samples.WEIGHTS[name]((256, 256), "cuda")
    x = linear_cases.activations(tokens, weight).to(getattr(torch, dtype))
    with fusedops.force_path("auto"):
        return fusedops.explain(fusedops.linear, x, weight).variant


def linear_problems(variant: Linear) -> Iterator[Problem]:
    """The layer, in the first format that takes the variant. One token stands for eight."""
    tokens, wanted = 1 if variant.tokens == 8 else variant.tokens, variants.name_of(variant)
    names = (
        name for name in linear_cases.FORMATS if _linear_variant(name, tokens, variant.x) == wanted
    )
    for name, shape in itertools.product(itertools.islice(names, 1), linear_cases.LAYER):
        weight = samples.WEIGHTS[name](shape, "cuda")
        x = linear_cases.activations(tokens, weight).to(getattr(torch, variant.x))
        yield fusedops.linear, (x, weight)


def encode_problems(variant: Encode) -> Iterator[Problem]:
    dense = torch.randn(ROWS, COLUMNS, dtype=torch.bfloat16, device="cuda")
    outer = torch.ones((), device="cuda") if variant.encoder == "nvfp4" else None
    for group in [4096, COLUMNS] if variant.span == 4096 else [variant.span]:
        yield torch.ops.fusedops.pack, (dense, variant.encoder, group, True, outer)


PROBLEMS: dict[type, Callable[[Any], Iterator[Problem]]] = {
    Runs: affine_problems,
    Columns: affine_problems,
    Paired: paired_problems,
    Resident: dynamic_problems,
    Looping: dynamic_problems,
    Chain: chain_problems,
    Decode: packed_problems,
    Linear: linear_problems,
    Encode: encode_problems,
}


def compile_ahead(variant: Variant, tile: Tile, architecture: int) -> None:
    tiles.winners[tiles.tuning_key(variant)] = tile
    jit.image_of(variants.name_of(variant), architecture)


def floor_fraction(problem: Problem, variant: Variant) -> float:
    op, args = problem
    ran = fusedops.explain(op, *args)
    if ran.variant != variants.name_of(variant):
        raise RuntimeError(f"a problem meant for {variants.name_of(variant)} ran {ran.variant}")
    if isinstance(variant, Linear):
        x, weight = args
        measure = linear_cases.cold_time(linear_cases.cold_calls("fusedops", "", weight), x)
        moved = weight.nbytes
    else:
        measure = timing.graph_time(partial(op, *args), calls=4)
        moved = bytes_moved(args, ran.result)
    seconds = timing.median(measure, 3)
    return moved / timing.copy_rate("cuda") / seconds


def best_tile(variant: Variant, candidates: list[Tile]) -> Tile:
    key = tiles.tuning_key(variant)
    problems, scores = list(PROBLEMS[type(variant)](variant)) if candidates else [], {}
    if not problems:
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
    by_key = {
        tiles.tuning_key(variant): variant for variant in reversed(variants.PRECOMPILED + PRODUCTS)
    }
    candidates = [
        (variant, KERNELS[type(variant)].candidates(variant))
        for key, variant in sorted(by_key.items())
        if key.startswith(tuple(options.keys))
    ]
    major, minor = torch.cuda.get_device_capability()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        pairs = [(variant, tile) for variant, some in candidates for tile in some]
        for job in [pool.submit(compile_ahead, *pair, 10 * major + minor) for pair in pairs]:
            job.result()

    with fusedops.force_path("jit"):
        for variant, some in candidates:
            print("winner:", best_tile(variant, some), flush=True)
    lines = [
        f"  {json.dumps(key)}: {list(tile[:4] if tile.registers else tile[:3])}"
        for key, tile in sorted(tiles.winners.items())
    ]
    options.output.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
