"""Writes small integers one after another into int32 words, lowest bits first."""

from __future__ import annotations

import torch
from torch import Tensor


def as_words(fields: Tensor, bits: int, dim: int = -1) -> Tensor:
    """`fields` are from 0 to `2**bits - 1`. The last word is filled with zeros."""
    along = fields.movedim(dim, -1).long()
    count = along.shape[-1]
    along = torch.constant_pad_nd(along, [0, -count % 32]).unflatten(-1, (-1, 32))
    words = along.new_zeros(*along.shape[:-1], bits + 1)  # 32 fields fill `bits` words
    for at in range(32):
        word, shift = divmod(at * bits, 32)
        words[..., word] |= along[..., at] << shift
        words[..., word + 1] |= along[..., at] >> (32 - shift)
    kept = words[..., :bits].flatten(-2)[..., : -(-count * bits // 32)]
    return kept.int().movedim(-1, dim).contiguous()
