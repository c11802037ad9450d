"""attend: attention for a few new tokens, which it also writes to the cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._core.checks import BadArgument, Result, check_device, check_tensor
from fusedops._core.dtypes import FLOATS, name_of
from fusedops._core.symbolic import agree
from fusedops._runtime.native import callbacks
from fusedops._triton_kernels.facts.codes import ATTEND_LONGEST

from .registry import Op, register

_SCORING = "Tensor? sinks=None, float? scale=None, int? window=None, float? softcap=None"
PLACE_WORDS = 5
_FLOAT32 = torch.finfo(torch.float32)


def _admit(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], q: Tensor) -> None:
    check_tensor(name, tensor, dtypes)
    check_device(name, tensor, "q", q)


def _check_rank(name: str, tensor: Tensor, rank: int, axes: str) -> None:
    if tensor.dim() != rank:
        raise BadArgument(f"{name} has shape {list(tensor.shape)}, but must be {axes}")


def _check_shape(name: str, tensor: Tensor, *needed: int) -> None:
    if not agree(tensor.shape, needed):
        raise BadArgument(f"{name} has shape {list(tensor.shape)}, but needs {list(needed)}")


def _admit_heads(q: Tensor, /, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        _admit(name, tensor, FLOATS, q)
        _check_rank(name, tensor, 4, "[batch, heads, tokens, width]")
        if tensor.dtype != q.dtype:
            raise BadArgument(f"{name} is {name_of(tensor.dtype)}, but q is {name_of(q.dtype)}")


def _check(*args: Any) -> Result:
    q, k, v, keys, values, length, mask, sinks, _, window, softcap = args
    _admit_heads(q, q=q, k=k, v=v)
    (batch, heads, tokens, key_width), key_heads, value_width = q.shape, k.shape[1], v.shape[3]
    _check_shape("k", k, batch, key_heads, tokens, key_width)
    _check_shape("v", v, batch, key_heads, tokens, value_width)
    if key_heads == 0 or heads < key_heads or heads % key_heads:
        raise BadArgument(f"q has {heads} heads, but needs a multiple of the {key_heads} of k")
    if key_width == 0 or value_width == 0:
        raise BadArgument("the heads of q, k and v must not be empty")
    _admit("length", length, [torch.int64], q)
    if length.dim():
        _check_shape("length", length, batch)
    if sinks is not None:
        _admit("sinks", sinks, FLOATS, q)
        _check_shape("sinks", sinks, heads)

    _admit_heads(q, keys=keys, values=values)
    room = keys.shape[2]
    _check_shape("keys", keys, batch, key_heads, room, key_width)
    _check_shape("values", values, batch, key_heads, room, value_width)
    if not tokens <= room <= ATTEND_LONGEST:
        raise BadArgument(f"keys has room for {room} tokens, but needs {tokens} to 2^30")
    if mask is not None:
        _admit("mask", mask, [torch.bool], q)
        _check_rank("mask", mask, 2, "[batch, positions]")
        _check_shape("mask", mask, batch, min(mask.shape[1], ATTEND_LONGEST))
    if window is not None and window < 1:
        raise BadArgument(f"window is {window}, but must be positive")
    if softcap is not None and not _FLOAT32.tiny <= softcap <= _FLOAT32.max:
        raise BadArgument("softcap must be positive and finite")
    return Result([batch, tokens, heads, value_width], q.dtype, ())


def _reference(*args: Any) -> Tensor:
    """Works on every entry, so that no shape depends on the length."""
    q, k, v, keys, values, length, mask, sinks, scale, window, softcap = args
    (batch, heads, tokens, width), (_, key_heads, room, _) = q.shape, keys.shape
    if q.numel() == 0:
        return q.new_empty(batch, tokens, heads, v.shape[3])
    new = length.clamp(0, ATTEND_LONGEST).expand(batch)[:, None] + torch.arange(
        tokens, device=q.device
    )
    for cache, states in ((keys, k), (values, v)):
        cache.scatter_(2, (new % room)[:, None, :, None].expand(states.shape), states)

    last = new[:, -1:]
    held = last - (last - torch.arange(room, device=q.device)) % room  # each entry's position
    is_token = held >= 0
    if mask is not None:
        padded = torch.nn.functional.pad(mask, (0, 1), value=True)
        is_token &= padded.gather(1, held.clamp(0, mask.shape[1]))
    age = new[:, :, None] - held[:, None]
    is_seen = is_token[:, None] & (age >= 0) & (age < min(window or room, room))

    with torch.autocast(q.device.type, enabled=False):
        grouped = q.float().unflatten(1, (key_heads, -1))
        scores = grouped @ keys.float().mT[:, :, None] * (width**-0.5 if scale is None else scale)
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        scores = scores.masked_fill(~is_seen[:, None, None], -torch.inf)
        # The sink takes its share of the weight. A query that sees nothing gives it all.
        sinks = q.new_full([heads], -torch.inf) if sinks is None else sinks
        sinks = sinks.float().clamp(min=_FLOAT32.min).reshape(key_heads, -1, 1, 1)
        weights = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1).softmax(-1)
        used = values.float().where(is_seen.any(1)[:, None, :, None], 0)
        sums = weights[..., :-1] @ used[:, :, None]
    return sums.flatten(1, 2).transpose(1, 2).contiguous().to(q.dtype)


def _sample(shape: tuple[int, int], device: str) -> tuple[Any, ...]:
    def heads(count: int, tokens: int) -> Tensor:
        return torch.randn(2, count, tokens, 64, dtype=torch.bfloat16, device=device)

    room = shape[0] + 1
    length = torch.tensor(room - 1, device=device)
    return heads(8, 1), heads(2, 1), heads(2, 1), heads(2, room), heads(2, room), length


register(
    Op(
        "attend",
        "Tensor q, Tensor k, Tensor v, Tensor(a!) keys, Tensor(b!) values, Tensor length, "
        f"Tensor? mask=None, {_SCORING}",
        _check,
        _sample,
        reference=_reference,
        gradient="refused",
    )
)

# For a replayed step: see csrc/ops/attention.cpp.
callbacks.define(
    "attend_at(Tensor q, Tensor k, Tensor v, Tensor(a!) place, Tensor(b!) arrivals, "
    f"Tensor length, {_SCORING}, Tensor? cosines=None, Tensor? sines=None, int half=0, "
    "Tensor? query_weight=None, Tensor? key_weight=None, float epsilon=0, float added=0, "
    "bool rounds_first=False) -> Tensor"
)


def place_of(keys: Tensor, values: Tensor, mask: Tensor | None) -> list[int]:
    """How `attend_at` is told of these contiguous tensors: a Ring of csrc/core/attention.h."""
    padding = [0, 0] if mask is None else [mask.data_ptr(), mask.shape[1]]
    return [keys.data_ptr(), values.data_ptr(), keys.shape[2], *padding]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    length: Tensor,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Writes `k` and `v` to the cache, and attends to it causally. Gives `[B, T, H, Dv]`.

    Args:
        q: `[B, H, T, D]`, for `T` new tokens.
        k: `[B, KV, T, D]`, where `KV` divides `H`. `v` is `[B, KV, T, Dv]`.
        keys: `[B, KV, room, D]`, and `values` likewise. Position `p` lies in entry `p % room`.
        length: int64, of shape `[]` or `[B]`: the position of the first new token.
        mask: bool `[B, P]`, False where a position is padding. Those from `P` on are not.
        sinks: `[H]`, a score for each head that takes part in the softmax and has no value.
        scale: multiplies the scores; by default `D ** -0.5`.
        window: the most positions that a token sees, with its own.
        softcap: turns each score into `softcap * tanh(score / softcap)`.
    """
    scoring = sinks, scale, window, softcap
    return torch.ops.fusedops.attend.default(q, k, v, keys, values, length, mask, *scoring)
