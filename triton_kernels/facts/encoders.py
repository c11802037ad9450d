"""The formats that `pack` writes, and the numbers that its three back ends share.

An encoder takes a group of neighbouring weights. It finds the group's parameters from its lowest
and highest values, and then each weight's code. A group with NaN or an infinity is encoded as
zeros with a scale of NaN.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from .formats import BLOCKS


class Encoder(NamedTuple):
    family: str  # the name of its function in each back end
    bits: int
    group: int = 0  # 0 if the caller chooses
    scales: str = ""  # their dtype, if they lie in a tensor of their own. "dense" is the input's
    block_bytes: int = 0  # of a group, if it holds its own scales
    offset: bool = False  # its range need not be symmetric


def _gguf(name: str, family: str, bits: int) -> Encoder:
    block = BLOCKS[name]
    return Encoder(family, bits, block.elements, "", block.size, "m" in block.fields)


ENCODERS = {
    **{
        name: _gguf(name, "plain", int(name[1]))
        for name in ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")
    },
    **{name: _gguf(name, "searched", int(name[1])) for name in ("Q4_K", "Q5_K", "Q6_K")},
    "nf4": Encoder("table", 4, scales="float32"),
    "fp4": Encoder("table", 4, scales="float32"),
    "mxfp4": Encoder("microscaled", 4, 32, "uint8"),
    "mxfp8": Encoder("microscaled", 8, 32, "uint8"),
    "nvfp4": Encoder("microscaled", 4, 16, "uint8"),
    "int4": Encoder("affine", 4, scales="dense", offset=True),
    "int8": Encoder("affine", 8, scales="dense", offset=True),
    "fp8": Encoder("affine", 8, scales="dense"),
}


def _float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]


# What each of bitsandbytes' codes stands for.
_FP4 = [_float32(value / 12) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
TABLES = {
    "nf4": [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    "fp4": [*_FP4, *(0.0 - value for value in _FP4)],
}
# A value's rank is how many bounds it exceeds. RANKED has the codes by rank, a nibble each.
_ORDERS = {name: sorted(range(16), key=table.__getitem__) for name, table in TABLES.items()}
RANKED = {
    name: sum(code << 4 * at for at, code in enumerate(order)) for name, order in _ORDERS.items()
}
BOUNDS = {
    name: tuple(
        _float32(TABLES[name][order[at]] + TABLES[name][order[at + 1]]) / 2 for at in range(15)
    )
    for name, order in _ORDERS.items()
}
# For a magnitude. Every other bound lies just below the midpoint, so that ties go to even codes.
BOUNDS["e2m1"] = (0.25, 0.75 - 2**-24, 1.25, 1.75 - 2**-23, 2.5, 3.5 - 2**-22, 5.0)

# The K types search for each sub-block's scale. A trial stretches its range over some more or fewer
# steps than there are, shifts it by part of a step, and fits the resulting codes by least squares.
# The weights are first rounded to integers up to GRID, so each sum is exact in any order.
GRID = 16383
LARGEST_SEARCHED = 2.0**28  # no float16 scale reaches it
# Picked greedily from a grid of pairs, for the least squared error on a language model's weights.
_WITH_OFFSET = ((0.3, -0.4), (0.15, 0.2), (-0.75, -0.1), (0.0, 0.0), (-1.8, -0.1), (-1.05, 0.2))
_CENTRED = tuple((stretch, 0.0) for stretch in (-2, -1.5, -1, -0.75, -0.5, -0.25, 0, 0.25, 0.5))


def _trials(steps: int, pairs: tuple[tuple[float, float], ...]) -> tuple[float, ...]:
    numbers = (((steps + stretch) / GRID, shift) for stretch, shift in pairs)
    return tuple(_float32(number) for pair in numbers for number in pair)


# In turn, the factor and the shift that take an integer of the grid to its code.
TRIALS = {
    "Q4_K": _trials(15, _WITH_OFFSET),
    "Q5_K": _trials(31, _WITH_OFFSET),
    "Q6_K": _trials(32, _CENTRED),
}
