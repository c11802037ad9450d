"""Attention by torch's own function, in float64, on a cache that is no ring."""

import torch
import torch.nn.functional as F


def attention(q, keys, values, mask=None, sinks=None, scale=None, window=None, softcap=None):
    """One row: `q` is `[H, T, D]`, and the others end with its tokens. Gives `[T, H, Dv]`."""
    (heads, tokens, width), length = q.shape, keys.shape[1]
    q = q.double()
    keys, values = (
        states.double().repeat_interleave(heads // len(keys), 0) for states in (keys, values)
    )
    age = torch.arange(length - tokens, length)[:, None] - torch.arange(length)
    is_seen = (age >= 0) & (age < (window or length))
    if mask is not None:
        is_seen &= F.pad(mask[:length], (0, max(length - len(mask), 0)), value=True)
    if sinks is None and softcap is None:
        return F.scaled_dot_product_attention(q, keys, values, is_seen, scale=scale).transpose(0, 1)
    scores = q @ keys.mT * (width**-0.5 if scale is None else scale)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    weights = scores.exp() * is_seen
    total = weights.sum(-1, keepdim=True) + (
        0 if sinks is None else sinks.double().exp()[:, None, None]
    )
    return (weights / total).nan_to_num(0).matmul(values).transpose(0, 1)


def as_ring(states, room):
    """Entries that no position has reached hold NaN."""
    ring = states.new_full((len(states), room, states.shape[2]), torch.nan)
    for position in range(max(states.shape[1] - room, 0), states.shape[1]):
        ring[:, position % room] = states[:, position]
    return ring
