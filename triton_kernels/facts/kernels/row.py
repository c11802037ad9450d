"""What the row of a kernel says."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Variant = Any  # an instance of some row's `variant`
HALVES = ("float16", "bfloat16")


class Tile(NamedTuple):
    """The share of one GPU program. A kernel's row says what `depth` and `repeats` mean to it."""

    warps: int
    depth: int = 1  # unless the row says otherwise, the vectors that a thread has in flight
    repeats: int = 1
    registers: int = 0  # the most that a thread may have, if it matters
    stages: int = 2  # of copies to shared memory, if it makes any


class Kernel(NamedTuple):
    """`function` and `tile` may also be functions of the variant."""

    variant: Any  # a NamedTuple class: what one binary is compiled for
    arguments: Any  # another, as in arguments.py: what a launch passes
    function: str | Callable[[Variant], str]  # its module in triton_kernels/, a dot, and its name
    shipped: Sequence[Variant]  # in the wheel. Triton compiles others when they are first needed
    tile: Tile | Callable[[Variant], Tile] = Tile(4, 4)  # unless tiles.json has a tuned one
    # The function's constants. It also gets ARCH, VECTORS and LANES, if it takes them.
    constants: Callable[[Variant, Tile], dict[str, Any]] = lambda variant, tile: {}
    types: Callable[[Variant], dict[str, str]] = lambda variant: {}  # those in braces
    # The dtype of each tensor that is moved in vectors of `variant.lanes`.
    vectors: Callable[[Variant], dict[str, str]] = lambda variant: {}
    aligned: Sequence[str] = ()  # other pointers that are multiples of 16
    candidates: Callable[[Variant], list[Tile]] = lambda variant: []  # for benchmarks/tune.py
    on_small_cores: Callable[[Variant, Tile], Tile] = lambda variant, tile: tile
    architectures: range = range(75, 1000)
    newest_ptx: int = 90  # the shipped binaries for later GPUs are assembled from this one's


KERNELS: dict[type, Kernel] = {}  # by the class of their variants


def register(kernel: Kernel) -> None:
    KERNELS[kernel.variant] = kernel


def chosen_for(variant: Variant, choice: Any) -> Any:
    return choice(variant) if callable(choice) else choice


def device_code(path: str) -> Any:
    """Imports Triton, which reading the rows must not."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"...{module}", __package__), name)
