"""Reductions along the last axis, and the norms made of them. Sums are in float32 or wider."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusedops._core.dtypes import name_of
from fusedops._core.symbolic import agree, surely

from .._errors import FuseError
from .._graph.nodes import Graph, Node, normalize_axis
from .._graph.operations import register_of
from . import views
from .formulas import Value, where


def _rows(graph: Graph, input: Node, dim: Any, floats_only: bool = True) -> Any:
    """The input in a register's dtype, if `dim` is its last axis."""
    rank = len(graph._node(input).sizes)
    dims = dim if isinstance(dim, list | tuple) else [dim]
    axes = (
        range(rank)
        if dim is None or not dims
        else [normalize_axis(axis, max(rank, 1)) for axis in dims]
    )
    if [*axes] != [rank - 1]:
        raise FuseError("only a reduction along the last axis can be fused")
    graph._operand_dtype("add", [input])  # refuses FP8
    if floats_only and not input.dtype.is_floating_point:
        raise FuseError(f"the input is {name_of(input.dtype)}, but must be a float")
    return Value(graph, graph.cast(input, register_of(input.dtype)))


def _reduced(x: Value, operation: str) -> Any:
    graph, node = x.graph, x.node
    if not surely(node.sizes[-1] == 0):
        return Value(graph, graph._reduce(operation, node))
    if operation != "add":
        raise FuseError("the last axis is empty")
    zeros = graph.broadcast(graph.cast(0, node.dtype), [*node.sizes[:-1], 1])
    return Value(graph, graph._laid_out(zeros, graph._contiguous(zeros).strides, node.device))


def _mean(x: Value, correction: Any = 0) -> Any:
    # A graph with a symbolic length never runs: it is built only for its results' shapes.
    length = x.node.sizes[-1] if type(x.node.sizes[-1]) is int else 1
    count: Any = Value(x.graph, x.graph.cast(length, x.node.dtype))
    correction = int(correction) if isinstance(correction, torch.SymInt) else correction
    return _reduced(x, "add") / (count - correction).maximum(0)


def _finished(x: Value, dtype: torch.dtype, keepdim: bool = True) -> Node:
    node = x.graph.cast(x.node, dtype)
    return node if keepdim else views.index(x.graph, node, (..., 0))


def _as(graph: Graph, input: Node, dtype: torch.dtype | None) -> Node:
    return graph.cast(input, dtype or graph._node(input).dtype)


def _sum(
    graph: Graph, input: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Node:
    input = _as(
        graph, input, dtype or (input.dtype if input.dtype.is_floating_point else torch.int64)
    )
    return _finished(_reduced(_rows(graph, input, dim, False), "add"), input.dtype, keepdim)


def _mean_call(
    graph: Graph, input: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Node:
    input = _as(graph, input, dtype)
    return _finished(_mean(_rows(graph, input, dim)), input.dtype, keepdim)


def _extreme(operation: str) -> Any:
    def build(graph: Graph, input: Node, dim: Any = None, keepdim: bool = False) -> Node:
        return _finished(_reduced(_rows(graph, input, dim, False), operation), input.dtype, keepdim)

    return build


def _spread(is_root: bool) -> Any:
    def build(
        graph: Graph,
        input: Node,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Any = None,
    ) -> Node:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        x = _rows(graph, input, dim)
        variance = _mean(
            (x - _mean(x)).square(), int(unbiased) if correction is None else correction
        )
        return _finished(variance.sqrt() if is_root else variance, input.dtype, keepdim)

    return build


def _softmax(is_log: bool) -> Any:
    def build(graph: Graph, input: Node, dim: Any = None, dtype: Any = None) -> Node:
        input = _as(graph, input, dtype)
        x = _rows(graph, input, dim)
        if surely(input.sizes[-1] == 0):
            return graph._contiguous(input)
        lowered = x - _reduced(x, "maximum")
        total = _reduced(lowered.exp(), "add")
        result = lowered - total.log() if is_log else lowered.exp() / total
        return graph._contiguous(_finished(result, input.dtype))

    return build


def _normalized(x: Any, input: Node, shape: Any, weight: Any, bias: Any, eps: Any) -> Node:
    graph, last = x.graph, input.sizes[-1:]
    for name, sizes in [
        ("normalized_shape", shape if isinstance(shape, list | tuple) else [shape]),
        *(
            (name, graph._node(parameter).sizes)
            for name, parameter in (("weight", weight), ("bias", bias))
            if parameter
        ),
    ]:
        if not agree(sizes, last):
            raise FuseError(f"{name} is {list(sizes)}, but must be the last axis, {list(last)}")
    result = x * (_mean(x.square()) + eps).rsqrt()
    result = result if weight is None else result * graph.cast(weight, x.node.dtype)
    result = result if bias is None else result + graph.cast(bias, x.node.dtype)
    return graph._contiguous(_finished(result, input.dtype))


def _rms_norm(
    graph: Graph, input: Node, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Node:
    x = _rows(graph, input, -1)
    eps = torch.finfo(x.node.dtype).eps if eps is None else eps
    return _normalized(x, input, normalized_shape, weight, None, eps)


def _layer_norm(
    graph: Graph,
    input: Node,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> Node:
    x = _rows(graph, input, -1)
    return _normalized(x - _mean(x), input, normalized_shape, weight, bias, eps)


def dynamic_scales(graph: Graph, input: Node, block_size: Sequence[int], highest: int) -> Node:
    """Those of `quantize_dynamic`, whose arguments have been checked."""
    *leading, length = input.sizes or [0]
    if not input.sizes or any(
        not surely(block == 1) and not surely(size == 1)
        for block, size in zip(block_size, leading, strict=False)
    ):
        raise FuseError("only blocks along the last axis can be fused")
    sizes, block = graph.apply("abs", graph.cast(input, torch.float32)), block_size[-1]
    if surely(length == 0):
        return sizes
    block = length if surely(block >= length) else block
    whole = length // block * block
    parts = [
        views.unflatten(
            graph, views.index(graph, sizes, (..., slice(whole))), -1, [length // block, block]
        )
    ]
    if not surely(whole == length):
        parts.append(views.index(graph, sizes, (..., None, slice(whole, None))))
    largest = graph.cat(
        [views.index(graph, graph._reduce("maximum", part), (..., 0)) for part in parts], -1
    )
    scales: Any = Value(graph, graph.apply("div", largest, float(highest)))
    return where(scales == 0, 1.0, scales).node


REDUCING = {
    "sum": _sum,
    "mean": _mean_call,
    "amax": _extreme("maximum"),
    "amin": _extreme("minimum"),
    "var": _spread(is_root=False),
    "std": _spread(is_root=True),
    "softmax": _softmax(is_log=False),
    "log_softmax": _softmax(is_log=True),
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
}
