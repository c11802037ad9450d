"""The strides that eager gives an elementwise result. It mirrors csrc/core/layout.cpp."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .symbolic import comparable, surely

Layout = tuple[Sequence[int], Sequence[int]]  # sizes and strides


def _broadcast_strides(layout: Layout, shape: Sequence[int]) -> list[int]:
    missing = len(shape) - len(layout[0])
    axes = zip(*layout, shape[missing:], strict=True)
    return [0] * missing + [
        comparable(stride) if surely(size == full) else 0 for size, stride, full in axes
    ]


def _compare_axes(shape: Sequence[int], inputs: list[list[int]], a: int, b: int) -> int:
    for strides in inputs:
        if strides[a] == 0 or strides[b] == 0:
            continue
        if strides[a] != strides[b]:
            return 1 if strides[a] > strides[b] else -1
        if comparable(shape[a]) > comparable(shape[b]):
            return 1
    return 0


def result_strides(shape: Sequence[int], leaders: Sequence[torch.Tensor]) -> list[int]:
    return strides_following(shape, [(tensor.shape, tensor.stride()) for tensor in leaders])


def strides_following(shape: Sequence[int], leaders: Sequence[Layout]) -> list[int]:
    inputs = [_broadcast_strides(layout, shape) for layout in leaders]
    order = list(reversed(range(len(shape))))  # innermost first
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            comparison = _compare_axes(shape, inputs, order[other], order[moving])
            if comparison < 0:
                break
            if comparison > 0:
                order[other], order[moving] = order[moving], order[other]
                moving = other
    strides = [0] * len(shape)
    stride = 1
    for axis in order:
        strides[axis] = stride
        stride *= torch.sym_max(shape[axis], 1)
    return strides
