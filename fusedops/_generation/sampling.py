"""Top-p after top-k, on those k scores. transformers' processor sorts the whole vocabulary."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper


class TopKThenP(LogitsProcessor):
    """As the host's two do it: top-k keeps all that tie with its last, and top-p may keep only some
    of equal scores. Logits in 16 bits have many ties."""

    def __init__(self, top_k: int, top_p: float, least: int) -> None:
        self._top_k, self._top_p, self._least = top_k, top_p, least

    def __call__(self, input_ids: Any, scores: Tensor) -> Any:
        top = scores.topk(min(self._top_k, scores.shape[-1])).values
        weights = (top - top[:, :1]).exp()
        lightest = weights[:, -1:]
        unlisted = (scores >= top[:, -1:]).sum(-1, keepdim=True) - top.shape[-1]
        from_below = weights.flip(-1).cumsum(-1) + unlisted * lightest
        dropped_weight = from_below[:, -1:] * (1 - self._top_p)
        kept = (from_below > dropped_weight).sum(-1, keepdim=True).clamp(min=self._least)
        last = top.gather(-1, kept.clamp(max=top.shape[-1]) - 1)
        kept += (unlisted - (dropped_weight / lightest).floor()).nan_to_num(0).clamp(min=0).long()
        ties = (scores == last).cumsum(-1)
        dropped_ties = ties[:, -1:] + (top > last).sum(-1, keepdim=True) - kept
        is_dropped = (scores < last) | ((scores == last) & (ties <= dropped_ties))
        return torch.where(is_dropped, -math.inf, scores)


def without_sorting(processors: LogitsProcessorList) -> LogitsProcessorList:
    result = LogitsProcessorList(processors[:1])
    for processor in processors[1:]:
        before = result[-1]
        is_pair = (type(before), type(processor)) == (TopKLogitsWarper, TopPLogitsWarper)
        if is_pair and before.filter_value == processor.filter_value == -math.inf:
            result[-1] = TopKThenP(before.top_k, processor.top_p, processor.min_tokens_to_keep)
        else:
            result.append(processor)
    return result
