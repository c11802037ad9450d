"""Top-k, top-p and min-p, in place of transformers' own, which sort or search the vocabulary."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    MinPLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from fusedops._runtime.native import callbacks

callbacks.define("top_k(Tensor scores, int k) -> Tensor")
callbacks.define("top_p(Tensor scores, float p) -> Tensor")


def _min_p(scores: Tensor, least: float) -> Tensor:
    lowest = scores.amax(-1, keepdim=True) + (math.log(least) if least else -math.inf)
    return scores.masked_fill(scores < lowest, -math.inf)


# By the host's class: the function, and the attribute that it takes.
_KINDS: dict[type, tuple[Any, str]] = {
    TopKLogitsWarper: (torch.ops._fusedops.top_k.default, "top_k"),
    TopPLogitsWarper: (torch.ops._fusedops.top_p.default, "top_p"),
    MinPLogitsWarper: (_min_p, "min_p"),
}


class Truncation(LogitsProcessor):
    def __init__(self, hosts: Any) -> None:
        self._hosts = hosts
        self._function, self._setting = _KINDS[type(hosts)]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if scores.dtype == torch.float32 and scores.dim() == 2:
            try:
                return self._function(scores.contiguous(), getattr(self._hosts, self._setting))
            except RuntimeError as error:  # as on a GPU that has neither a binary nor Triton
                if "no kernel" not in str(error):
                    raise
        return self._hosts(input_ids, scores)


def _is_usual(processor: Any) -> bool:
    is_known = type(processor) in _KINDS and processor.filter_value == -math.inf
    # Top-k has already counted its own minimum in.
    return is_known and (hasattr(processor, "top_k") or processor.min_tokens_to_keep == 1)


def without_sorting(processors: LogitsProcessorList) -> LogitsProcessorList:
    return LogitsProcessorList(
        [Truncation(each) if _is_usual(each) else each for each in processors]
    )
