"""Encoders that weigh each column's error as they search for scales. They run on any device.

Here a group is a column of a matrix, so that its sums add whole rows, which is quick on a CPU.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops._triton_kernels.facts.encoders import ENCODERS, Encoder

from . import encoding

FORMATS = (*(name for name, encoder in ENCODERS.items() if encoder.block_bytes), "int4")
_AT_ONCE = {"cpu": 2**17}  # weights: as many as stay in the cache
_AT_ONCE_ON_A_GPU = 2**23


class _Groups(NamedTuple):
    values: Tensor  # [group size, groups]
    weights: Tensor

    def codes(self, scale: Tensor, offset: Tensor | None, lowest: int, highest: int) -> Tensor:
        values = self.values if offset is None else self.values - offset
        return (values * encoding.inverse(scale)).nan_to_num_().round_().clamp_(lowest, highest)

    def error(self, scale: Tensor, offset: Tensor | None, lowest: int, highest: int) -> Tensor:
        missed = self.codes(scale, offset, lowest, highest).mul_(scale).sub_(self.values)
        return (
            (missed if offset is None else missed.add_(offset)).square_().mul_(self.weights).sum(0)
        )


def _stretches(steps: int, count: int) -> list[float]:
    """How many steps the largest value may take. Few codes gain most from clipping it."""
    return torch.linspace(steps - 1 - steps / 16, steps + 1 + steps / 16, count).tolist()


def _fit_scale(groups: _Groups, lowest: int, highest: int, may_be_negative: bool = True) -> Tensor:
    """`scale * code` fits the values. Each trial's codes get their best scale, by least squares."""
    values, weights = groups
    low, high = values.amin(0), values.amax(0)
    peak, weighted = torch.where(high > -low, high, low), weights * values
    unit, best, scale = values * encoding.inverse(peak), torch.zeros_like(peak), peak / lowest
    trials = [-steps for steps in _stretches(-lowest, 21)] + _stretches(highest, 9)
    if not may_be_negative:
        unit, scale = unit * peak.sign(), peak.abs() / highest
        trials = torch.linspace(highest - 1, 1.6 * highest, 27).tolist()
    for steps in trials:
        codes = (unit * steps).nan_to_num_().round_().clamp_(lowest, highest)
        products = (codes * weighted).sum(0)
        slope = products * encoding.inverse(codes.square_().mul_(weights).sum(0))
        scale, best = slope.where(slope * products > best, scale), best.maximum(slope * products)
    return scale


def _fit_line(groups: _Groups, highest: int, most_offset: float) -> tuple[Tensor, Tensor]:
    """`scale * code + offset` fits the values, with codes from 0."""
    values, weights = groups
    low, total = values.amin(0).clamp(max=most_offset), weights.sum(0)
    span, mean = values.amax(0) - low, (weights * values).sum(0) / total
    unit, centred = (values - low) * encoding.inverse(span), weights * (values - mean)
    scale, offset, best = span / highest, low, torch.zeros_like(low)
    for steps in _stretches(highest, 9):
        for shift in (-0.5, -0.25, 0, 0.25):
            middle = (highest - steps) / 2 + shift + 0.125
            codes = (unit * steps).add_(middle).nan_to_num_().round_().clamp_(0, highest)
            together, weighted = (codes * centred).sum(0), codes * weights
            mean_code = weighted.sum(0) / total
            spread = codes.sub_(mean_code).square_().mul_(weights).sum(0)
            slope = together * encoding.inverse(spread)
            start = mean - slope * mean_code
            wins = (slope * together > best) & (start <= most_offset)
            scale, offset = slope.where(wins, scale), start.where(wins, offset)
            best = (slope * together).where(wins, best)
    return scale, offset


def _best_of(errors: list[Tensor], *choices: list[Tensor]) -> Iterator[Tensor]:
    winner = torch.stack(errors).argmin(0, keepdim=True)
    return (torch.stack(candidates).gather(0, winner)[0] for candidates in choices)


def _plain(encoder: Encoder, groups: _Groups, is_finite: Tensor) -> Tensor:
    half, offset = 2 ** (encoder.bits - 1), None
    if encoder.offset:
        scale, offset = (part.half().float() for part in _fit_line(groups, 2 * half - 1, torch.inf))
        codes = groups.codes(scale, offset, 0, 2 * half - 1)
    else:
        lowest = max(-half, -127)  # llama.cpp's products take no -128
        scale = _fit_scale(groups, lowest, half - 1).half().float()
        codes = groups.codes(scale, None, lowest, half - 1) + half * (encoder.bits < 8)
    offset = offset if offset is None else offset[:, None]
    return encoding.plain_block(encoder, scale[:, None], offset, codes.T.int(), is_finite)


def _with_minima(encoder: Encoder, groups: _Groups, is_finite: Tensor) -> Tensor:
    highest = 2**encoder.bits - 1
    scale, offset = _fit_line(groups, highest, 0.0)
    d, m = ((part.view(-1, 8).amax(1) / 63).half() for part in (scale, 0 - offset))
    units = [unit.float().repeat_interleave(8) for unit in (d, m)]
    exact = scale * encoding.inverse(units[0]), (0 - offset) * encoding.inverse(units[1])
    # The two roundings work together, so the nearest pair is often not the best.
    pairs = [
        [
            (part.round() + step).nan_to_num().clamp(0, 63)
            for part, step in zip(exact, steps, strict=True)
        ]
        for steps in torch.cartesian_prod(*[torch.tensor([0, -1, 1])] * 2).tolist()
    ]
    errors = [groups.error(a * units[0], -b * units[1], 0, highest) for a, b in pairs]
    scales, minima = _best_of(errors, *map(list, zip(*pairs, strict=True)))
    codes = groups.codes(scales * units[0], -minima * units[1], 0, highest).T.reshape(-1, 256).int()
    six_bits = scales.view(-1, 8).int(), minima.view(-1, 8).int()
    return encoding.block_with_minima(encoder, d[:, None], m[:, None], *six_bits, codes, is_finite)


def _centred(encoder: Encoder, groups: _Groups, is_finite: Tensor) -> Tensor:
    scale = _fit_scale(groups, -32, 31)
    d = (0 - encoding.signed_size(scale.view(-1, 16)) / 128).half()
    unit = d.float().repeat_interleave(16)
    nearest = (scale * encoding.inverse(unit)).nan_to_num().round()
    candidates = [(nearest + step).clamp(-128, 127) for step in (0, -1, 1)]
    (scales,) = _best_of(
        [groups.error(each * unit, None, -32, 31) for each in candidates], candidates
    )
    codes = groups.codes(scales * unit, None, -32, 31).T.reshape(-1, 256).int() + 32
    return encoding.centred_block(d, scales.view(-1, 16), codes, is_finite)


def _int4(groups: _Groups, is_finite: Tensor, dtype: torch.dtype, symmetric: bool) -> list[Tensor]:
    """Its libraries expect positive scales."""

    def stored(scale: Tensor) -> Tensor:
        return scale.to(dtype).float().clamp(min=torch.finfo(dtype).tiny)

    if symmetric:
        scale = stored(_fit_scale(groups, -8, 7, may_be_negative=False))
        zero = torch.full_like(scale, 8)
    else:
        scale, offset = _fit_line(groups, 15, 0.0)
        exact = -offset / stored(scale)
        scales = [
            stored(scale * factor) for factor in (0.92, 0.96, 1, 1.04, 1.08) for _ in range(2)
        ]
        zeros = [exact.floor().clamp(0, 15), exact.ceil().clamp(0, 15)] * 5
        errors = [groups.error(a, -a * b, 0, 15) for a, b in zip(scales, zeros, strict=True)]
        scale, zero = _best_of(errors, scales, zeros)
    packed = encoding.planes(groups.codes(scale, -scale * zero, 0, 15).T.int(), 4, 1)
    return [packed, encoding.stored(scale[:, None], dtype, is_finite), (zero[:, None] - 8).char()]


def _encode_rows(
    rows: Tensor, importance: Tensor, name: str, group: int, symmetric: bool
) -> list[Tensor]:
    encoder = ENCODERS[name]
    values, is_finite = encoding.finite_groups(rows, encoder, group)
    size = group if encoder.family != "searched" else 32 if encoder.offset else 16
    # Errors in large weights cost a model more than their columns' activations alone suggest.
    squares = values.view(rows.shape).square()
    typical = squares.mean(1, keepdim=True).clamp(min=1e-30)
    weights = importance * (squares / typical + 1).sqrt()
    groups = _Groups(*(part.reshape(-1, size).T.contiguous() for part in (values, weights)))
    if name == "int4":
        return _int4(groups, is_finite, rows.dtype, symmetric)
    function = _plain if encoder.family == "plain" else _with_minima if encoder.offset else _centred
    return [function(encoder, groups, is_finite)]


def encode(
    dense: Tensor, name: str, group: int, symmetric: bool = True, *, importance: Tensor
) -> tuple[Tensor, ...]:
    """As the op `pack`, for a weight with elements. `importance` broadcasts to `[..., K]`."""
    *stack, height, columns = dense.shape
    importance = importance.to(dense.device, torch.float64).expand(*stack, columns)
    # A column that the calibration never used still counts a little.
    importance = importance / importance.amax(-1, keepdim=True).clamp(min=1e-300) + 1e-9
    step = max(_AT_ONCE.get(dense.device.type, _AT_ONCE_ON_A_GPU) // columns, 1)
    matrices = zip(dense.reshape(-1, height, columns), importance.reshape(-1, columns), strict=True)
    pieces = [
        _encode_rows(rows, weights.float(), name, group, symmetric)
        for matrix, weights in matrices
        for rows in matrix.split(step)
    ]
    parts = [torch.cat(part).view(*stack, height, -1) for part in zip(*pieces, strict=True)]
    return (*parts, *parts[:1] * 2)[:3]
