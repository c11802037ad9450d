"""The other kernels of a step: attention, a mixture's router, and sampling."""

from __future__ import annotations

from itertools import product, starmap
from typing import Any, NamedTuple

from ..arguments import Heads, Norm, Ring, Rotation, Scoring
from ..dtypes import WIDTHS
from .row import HALVES, Kernel, Tile, register


class Attend(NamedTuple):
    """Attention for a few new tokens."""

    dtype: str
    width: int


class AttendArguments(NamedTuple):
    result: Any = Heads()
    q: Any = Heads()
    k: Any = Heads()
    v: Any = Heads()
    ring: Any = Ring()
    scoring: Any = Scoring()
    rotation: Any = Rotation()
    query_norm: Any = Norm()
    key_norm: Any = Norm()
    lengths: Any = "*i64"
    length_stride: Any = "i64"
    tokens: Any = "i32"
    key_heads: Any = "i32"
    group: Any = "i32"
    key_width: Any = "i32"
    value_width: Any = "i32"
    most_parts: Any = "i32"
    workspace: Any = "*fp32"
    arrivals: Any = "*i32"


def _attend_tile(variant: Attend) -> Tile:
    """`repeats` is the keys that it takes at a time."""
    row_bytes = variant.width * WIDTHS[variant.dtype]
    return Tile(
        8, repeats=max(16, min(64, 16384 // row_bytes)), stages=3 if row_bytes <= 1024 else 1
    )


register(
    Kernel(
        Attend,
        AttendArguments,
        "attention.attend",
        shipped=[*starmap(Attend, product(HALVES, (64, 128, 256, 512)))],
        tile=_attend_tile,
        constants=lambda variant, tile: {
            "X": variant.dtype,
            "WIDTH": variant.width,
            "BLOCK": tile.repeats,
            "STAGES": tile.stages,
        },
        aligned=["workspace"],
        architectures=range(80, 1000),
    )
)


class ChooseExperts(NamedTuple):
    """A mixture's router."""

    dtype: str


class ChooseExpertsArguments(NamedTuple):
    scores: Any = "*u8"  # float32 after a softmax, else of the dtype of the logits
    ids: Any = "*i64"
    tokens: Any = "*u16"
    weight: Any = "*u16"
    bias: Any = "*u16"
    logits: Any = "*u16"
    arrivals: Any = "*i32"
    experts: Any = "i32"
    columns: Any = "i32"
    chosen: Any = "i32"
    takes_softmax: Any = "i32"


register(
    Kernel(
        ChooseExperts,
        ChooseExpertsArguments,
        "router.choose_experts",
        shipped=[*map(ChooseExperts, HALVES)],
        tile=Tile(1),
        constants=lambda variant, tile: {"X": variant.dtype},
        aligned=["tokens", "weight"],
    )
)


class Truncate(NamedTuple):
    """A round of top-k or top-p."""


class TruncateArguments(NamedTuple):
    result: Any = "*fp32"
    scores: Any = "*fp32"
    row_stride: Any = "i64"
    length: Any = "i32"
    count: Any = "i32"
    dropped_share: Any = "fp32"
    round: Any = "i32"
    tops: Any = "*fp32"
    findings: Any = "*i64"


register(
    Kernel(
        Truncate, TruncateArguments, "truncation.truncate", shipped=[Truncate()], tile=Tile(8, 4)
    )
)
