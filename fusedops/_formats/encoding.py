"""The encoders in PyTorch. Each takes float32 groups as rows, and gives their bytes as rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops._triton_kernels.facts.encoders import (
    BOUNDS,
    ENCODERS,
    GRID,
    LARGEST_SEARCHED,
    RANKED,
    TRIALS,
    Encoder,
)


class _Groups(NamedTuple):
    values: Tensor  # zeros, unless the group is finite
    is_finite: Tensor
    lowest: Tensor
    highest: Tensor
    size: Tensor


def _over(values: Tensor, divisor: float) -> Tensor:
    return values / torch.full_like(values, divisor)  # a GPU would multiply by 1 / number


def inverse(values: Tensor) -> Tensor:
    return torch.where(values == 0, 0, values.reciprocal())


def _clamped(values: Tensor, lowest: Any, highest: Any) -> Tensor:
    """NaN becomes `lowest`."""
    return torch.where(values > lowest, values, lowest).clamp(max=highest)


def _nearest(values: Tensor, lowest: Any, highest: Any) -> Tensor:
    return _clamped(values, lowest, highest).round().int()


def _ends(values: Tensor) -> tuple[Tensor, Tensor]:
    """-0.0 counts as less than 0.0."""

    def in_order(bits: Tensor) -> Tensor:
        return bits ^ (bits >> 31 & 0x7FFFFFFF)

    low, high = in_order(values.view(torch.int32)).aminmax(dim=-1, keepdim=True)
    return in_order(low).view(torch.float32), in_order(high).view(torch.float32)


def stored(scales: Tensor, dtype: torch.dtype, is_finite: Tensor) -> Tensor:
    word = getattr(torch, f"int{8 * dtype.itemsize}")
    return torch.where(is_finite, scales.to(dtype).view(word), torch.iinfo(word).max).view(dtype)


def planes(codes: Tensor, bits: int, run: int) -> Tensor:
    """A run of bytes holds its first `run` codes in the lowest bits of each, and the next above."""
    fields = (codes & (2**bits - 1)).unflatten(-1, (-1, 8 // bits, run))
    shifts = torch.arange(0, 8, bits, device=codes.device)[:, None]
    return (fields << shifts).sum(-2).flatten(1).to(torch.uint8)


def _block(*fields: Tensor) -> Tensor:
    return torch.cat([field.contiguous().view(torch.uint8) for field in fields], 1)


def plain_block(
    encoder: Encoder, d: Tensor, m: Tensor | None, codes: Tensor, is_finite: Tensor
) -> Tensor:
    fields = [] if m is None else [m.half()]
    fields += [planes(codes >> 4, 1, 1)] if encoder.bits == 5 else []
    low = planes(codes, 8 if encoder.bits == 8 else 4, 16)
    return _block(stored(d, torch.float16, is_finite), *fields, low)


def _plain(encoder: Encoder, groups: _Groups) -> Tensor:
    values, is_finite, lowest, highest, size = groups
    top = 2**encoder.bits - 1
    if encoder.offset:
        d = _over(highest - lowest, top)
        codes = _clamped((values - lowest) * inverse(d) + 0.5, 0, top).int()
    elif encoder.bits == 8:
        d = _over(size, 127)
        scaled = _clamped(values * inverse(d), -127, 127)
        nearly_half = torch.where(scaled < 0, -0.49999997, 0.49999997).float()
        codes = (scaled + nearly_half).int()  # ties go away from zero
    else:
        d = _over(values.gather(1, values.abs().argmax(1, keepdim=True)), -(top + 1) / 2)
        codes = _clamped(values * inverse(d) + (top / 2 + 1), 0, top).int()
    return plain_block(encoder, d, lowest if encoder.offset else None, codes, is_finite)


def _trials_of(encoder: Encoder) -> zip[tuple[float, float]]:
    numbers = TRIALS[f"Q{encoder.bits}_K"]
    return zip(numbers[::2], numbers[1::2], strict=True)


def _sum(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def _with_minima(encoder: Encoder, groups: _Groups) -> Tensor:
    values, top = groups.values.unflatten(1, (8, 32)), 2**encoder.bits - 1
    lowest, highest = _ends(values)
    lowest = torch.where(lowest < 0, lowest, 0)
    step = _over(highest - lowest, GRID)
    grid = _nearest((values - lowest) * inverse(step), 0, GRID)
    scales, minima, best = _over(highest - lowest, top), 0 - lowest, torch.zeros_like(step)
    for factor, shift in _trials_of(encoder):
        codes = _nearest(grid.float() * factor + shift, 0, top)
        together = (32 * _sum(codes * grid) - _sum(codes) * _sum(grid)).float()
        slope = together * inverse((32 * _sum(codes * codes) - _sum(codes) ** 2).float())
        start = lowest + (_sum(grid) - slope * _sum(codes)) / 32 * step
        wins = (slope * together > best) & (start <= 0)
        best, scales = (
            torch.where(wins, slope * together, best),
            torch.where(wins, slope * step, scales),
        )
        minima = torch.where(wins, 0 - start, minima)

    d, m = (_over(_ends(each[..., 0])[1], 63).half() for each in (scales, minima))
    scales, minima = (
        _nearest(each[..., 0] * inverse(unit.float()), 0, 63)
        for each, unit in ((scales, d), (minima, m))
    )
    factors, added = inverse(d.float() * scales), m.float() * minima
    codes = _nearest((values + added[..., None]) * factors[..., None], 0, top).flatten(1)
    return block_with_minima(encoder, d, m, scales, minima, codes, groups.is_finite)


def block_with_minima(
    encoder: Encoder,
    d: Tensor,
    m: Tensor,
    scales: Tensor,
    minima: Tensor,
    codes: Tensor,
    is_finite: Tensor,
) -> Tensor:
    six_bits = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, minima)]
    twelve = torch.cat([*six_bits, scales[:, 4:] & 15 | minima[:, 4:] << 4], 1).to(torch.uint8)
    fifth = [planes(codes >> 4, 1, 32)] if encoder.bits == 5 else []
    return _block(stored(d, torch.float16, is_finite), m, twelve, *fifth, planes(codes, 4, 32))


def signed_size(values: Tensor) -> Tensor:
    lowest, highest = _ends(values)
    return torch.where(highest >= -lowest, highest, lowest)


def _centred(encoder: Encoder, groups: _Groups) -> Tensor:
    values = groups.values.unflatten(1, (16, 16))
    step = _over(signed_size(values), -GRID)
    grid = _nearest(values * inverse(step), -GRID, GRID)
    scales = best = torch.zeros_like(step)
    for factor, _ in _trials_of(encoder):
        codes = _nearest(grid.float() * factor, -32, 31)
        products = _sum(codes * grid).float()
        slope = products * inverse(_sum(codes * codes).float())
        scales = torch.where(slope * products > best, slope * step, scales)
        best = best.maximum(slope * products)
    d = (0 - signed_size(scales[..., 0]) / 128).half()
    scales = _nearest(scales[..., 0] * inverse(d.float()), -128, 127)
    codes = _nearest(values * inverse(d.float() * scales)[..., None], -32, 31).flatten(1) + 32
    return centred_block(d, scales, codes, groups.is_finite)


def centred_block(d: Tensor, scales: Tensor, codes: Tensor, is_finite: Tensor) -> Tensor:
    low, high = planes(codes, 4, 64), planes(codes >> 4, 2, 32)
    return _block(low, high, scales.to(torch.int8), stored(d, torch.float16, is_finite))


def _rank(values: Tensor, name: str) -> Tensor:
    return sum((values > bound).int() for bound in BOUNDS[name])  # type: ignore[return-value]


def _e4m3(values: Tensor) -> Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def _table(name: str, groups: _Groups) -> tuple[Tensor, Tensor]:
    ranks = _rank(groups.values * groups.size.clamp(min=1e-38).reciprocal(), name)
    codes = ranks.new_tensor([RANKED[name] >> 4 * rank & 15 for rank in range(16)])[ranks]
    packed = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
    return packed, stored(groups.size, torch.float32, groups.is_finite)


def _microscaled(encoder: Encoder, groups: _Groups, outer: Tensor | None) -> tuple[Tensor, Tensor]:
    if outer is None:
        exponent = (groups.size.view(torch.int32) >> 23) - (2 if encoder.bits == 4 else 8)
        scales = torch.where(groups.is_finite, exponent.clamp(min=0), 255).to(torch.uint8)
        factor = ((254 - exponent.clamp(min=1)) << 23).view(torch.float32)
    else:
        scales = _clamped(_over(groups.size, 6) / outer, 2**-6, 448).to(torch.float8_e4m3fn)
        factor = outer.reciprocal() / scales.float()
        scales = stored(scales, scales.dtype, groups.is_finite).view(torch.uint8)
    if encoder.bits == 8:
        return _e4m3(groups.values * factor), scales
    codes = _rank(groups.values.abs() * factor, "e2m1") + 8 * groups.values.signbit()
    return planes(codes, 4, 1), scales


def _affine(
    encoder: Encoder, groups: _Groups, dtype: torch.dtype, symmetric: bool
) -> tuple[Tensor, ...]:
    """Rounded to the input's dtype at each step, as in compressed-tensors."""

    def rounded(values: Tensor) -> Tensor:
        return values.to(dtype).float()

    half, lowest = 2 ** (encoder.bits - 1), groups.lowest.clamp(max=0)
    span = groups.size if symmetric else rounded(groups.highest.clamp(min=0) - lowest)
    scale = rounded(
        _over(span, 448 if not encoder.offset else half - 0.5 if symmetric else 2 * half - 1)
    )
    scale = torch.where(scale == 0, 1, scale)
    scales, scaled = stored(scale, dtype, groups.is_finite), groups.values / scale
    if not encoder.offset:
        return _e4m3(scaled), scales
    zeros = _nearest(rounded(-half - rounded(lowest / scale)), -half, half - 1) * (not symmetric)
    codes = _nearest(scaled, (-half - zeros).float(), (half - 1 - zeros).float()) + zeros
    packed = planes(codes + 8 * (encoder.bits == 4), encoder.bits, 1)
    return (packed, scales) if symmetric else (packed, scales, zeros.to(torch.int8))


def finite_groups(dense: Tensor, encoder: Encoder, group: int) -> tuple[Tensor, Tensor]:
    """A row for each group, with zeros for one that cannot be encoded; and which ones can."""
    values = dense.float().reshape(-1, group)
    limit = LARGEST_SEARCHED if encoder.family == "searched" else math.inf
    is_finite = (values.abs() < limit).all(1, keepdim=True)
    return torch.where(is_finite, values, 0), is_finite


def encode(
    dense: Tensor, name: str, group: int, symmetric: bool, global_scale: Tensor | None
) -> list[Tensor]:
    """The codes, and any scales and zero points, each with a row per group."""
    encoder = ENCODERS[name]
    values, is_finite = finite_groups(dense, encoder, group)
    groups = _Groups(values, is_finite, *_ends(values), values.abs().amax(1, keepdim=True))
    if encoder.block_bytes:
        function = (
            _plain if encoder.family == "plain" else _with_minima if encoder.offset else _centred
        )
        return [function(encoder, groups)]
    if encoder.family == "table":
        return [*_table(name, groups)]
    if encoder.family == "affine":
        return [*_affine(encoder, groups, dense.dtype, symmetric)]
    if global_scale is not None:
        per_matrix = dense.shape[-2:].numel() // group
        global_scale = global_scale.flatten().repeat_interleave(per_matrix)[:, None]
    return [*_microscaled(encoder, groups, global_scale)]
