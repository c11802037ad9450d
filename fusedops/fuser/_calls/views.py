"""The calls that only rearrange, copy or cast values. Each adds its nodes to a graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fusedops._core.dtypes import name_of
from fusedops._core.symbolic import agree, surely

from .._errors import FuseError
from .._graph.nodes import Graph, Node, Operand, Pick, dense_strides, normalize_axis


def _listed(values: Sequence[Any]) -> list[Any]:
    """Sizes and axes come spread out or as one sequence."""
    listed = list(values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values)
    if not all(isinstance(value, int | torch.SymInt) for value in listed):
        raise FuseError("sizes and axes must be integers")
    return listed


def expand(graph: Graph, input: Node, *sizes: Any, size: Sequence[int] = ()) -> Node:
    wanted = _listed(sizes or [size])
    padded = [-1] * (len(wanted) - len(input.sizes)) + list(input.sizes)
    return graph.broadcast(
        input, [old if surely(new == -1) else new for new, old in zip(wanted, padded, strict=False)]
    )


def permute(graph: Graph, input: Node, *axes: Any, dims: Sequence[int] = ()) -> Node:
    return graph.permute(input, _listed(axes or [dims]))


def transpose(graph: Graph, input: Node, dim0: int, dim1: int) -> Node:
    axes = list(range(len(input.sizes)))
    first, second = (normalize_axis(dim, max(len(axes), 1)) for dim in (dim0, dim1))
    return graph.permute(input, [{first: second, second: first}.get(axis, axis) for axis in axes])


def unsqueeze(graph: Graph, input: Node, dim: int) -> Node:
    axes: list[int | None] = list(range(len(input.sizes)))
    axes.insert(normalize_axis(dim, len(axes) + 1), None)
    return graph.permute(input, axes)


def _bound(bound: Any, default: int, size: int) -> int:
    if bound is None:
        return default
    if surely(bound < 0):
        return 0 if surely(bound + size < 0) else torch.sym_max(bound + size, 0)
    return bound if surely(bound <= size) else torch.sym_min(bound, size)


def index(graph: Graph, input: Node, index: Any) -> Node:
    """Basic indexing: integers, slices, None and an ellipsis."""
    parts = list(index) if isinstance(index, tuple) else [index]
    spare = len(input.sizes) - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or parts.count(...) > 1:
        raise FuseError(f"there are too many indices for shape {list(input.sizes)}")
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * spare
    sizes: list[int] = []
    picks: list[Pick] = []
    for part in parts:
        fields = (part.start, part.stop, part.step) if isinstance(part, slice) else (part,)
        if not all(field is None or type(field) in (int, torch.SymInt) for field in fields):
            raise FuseError("only integers, slices, None and ... are supported as indices")
        size = 1 if part is None else input.sizes[len(picks)]
        if part is None:
            sizes.append(1)
        elif isinstance(part, slice):
            step = 1 if part.step is None else part.step
            if step < 1:
                raise FuseError(f"a step is {step}, but must be positive")
            start, stop = _bound(part.start, 0, size), _bound(part.stop, size, size)
            picks.append(Pick(len(sizes), start, step))
            count = (stop - start + step - 1) // step
            sizes.append(count if surely(count >= 0) else torch.sym_max(count, 0))
        elif not (surely(part < -size) or surely(part >= size)):
            picks.append(Pick(None, part + size if part < 0 else part))
        else:
            raise FuseError(f"index {part} is out of range for size {size}")
    return graph._view(graph._node(input), sizes, picks)


def reshape(
    graph: Graph, input: Node, *sizes: Any, shape: Sequence[int] = (), size: Sequence[int] = ()
) -> Node:
    wanted, count = _listed(sizes or [shape or size]), math.prod(graph._node(input).sizes)
    free = [axis for axis, size in enumerate(wanted) if surely(size == -1)]
    known = math.prod(size for axis, size in enumerate(wanted) if axis not in free)
    filled = [*wanted]
    if len(free) == 1 and not surely(known == 0):
        filled[free[0]] = count // known
    if any(surely(size < 0) for size in filled) or not agree([math.prod(filled)], [count]):
        raise FuseError(f"shape {list(input.sizes)} does not reshape to {wanted}")
    return graph._reshape(input, filled)


def flatten(graph: Graph, input: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    sizes = input.sizes or (1,)
    start, end = (normalize_axis(dim, len(sizes)) for dim in (start_dim, end_dim))
    if start > end:
        raise FuseError("start_dim comes after end_dim")
    return reshape(
        graph, input, [*sizes[:start], math.prod(sizes[start : end + 1]), *sizes[end + 1 :]]
    )


def unflatten(graph: Graph, input: Node, dim: int, sizes: Sequence[int]) -> Node:
    axis, parts = normalize_axis(dim, len(input.sizes)), _listed([sizes])
    if free := [at for at, size in enumerate(parts) if surely(size == -1)]:
        parts[free[0]] = input.sizes[axis] // (-math.prod(parts) or 1)
    if not agree([math.prod(parts)], [input.sizes[axis]]):
        raise FuseError(f"sizes {list(sizes)} do not multiply to {input.sizes[axis]}")
    return reshape(graph, input, [*input.sizes[:axis], *parts, *input.sizes[axis + 1 :]])


def squeeze(graph: Graph, input: Node, *dims: Any, dim: Any = None) -> Node:
    rank, given = len(input.sizes), dims or ([] if dim is None else [dim])
    axes = [normalize_axis(dim, max(rank, 1)) for dim in _listed(given)] if given else range(rank)
    parts = [
        0 if axis in axes and surely(size == 1) else slice(None)
        for axis, size in enumerate(input.sizes)
    ]
    return index(graph, input, tuple(parts))


def stack(graph: Graph, tensors: Sequence[Node], dim: int = 0) -> Node:
    return graph.cat([unsqueeze(graph, graph._node(tensor), dim) for tensor in tensors], dim)


def repeat_interleave(graph: Graph, input: Node, repeats: Any, dim: Any = None) -> Node:
    if not isinstance(repeats, int | torch.SymInt) or repeats < 1:
        raise FuseError("repeats must be a positive integer")
    input = flatten(graph, input) if dim is None else input
    axis = normalize_axis(dim or 0, len(input.sizes))
    blocks: list[Any] = [repeats if other == axis else 1 for other in range(len(input.sizes))]
    sizes = [size * block for size, block in zip(input.sizes, blocks, strict=True)]
    picks = [Pick(axis, block=block) for axis, block in enumerate(blocks)]
    return graph._contiguous(graph._view(input, sizes, picks))


def clone(graph: Graph, input: Node, *, memory_format: Any = None) -> Node:
    sizes = graph._node(input).sizes
    if memory_format in (None, torch.preserve_format):
        return graph._laid_out(input, dense_strides(sizes, [input]))
    if memory_format == torch.contiguous_format:
        return graph._contiguous(input)
    if len(sizes) != (4 if memory_format == torch.channels_last else 5):
        raise FuseError(f"{memory_format} does not suit shape {list(sizes)}")
    first, *middle, last = dense_strides([sizes[0], *sizes[2:], sizes[1]])
    return graph._laid_out(input, [first, last, *middle])


def contiguous(graph: Graph, input: Node, memory_format: Any = torch.contiguous_format) -> Node:
    return clone(graph, input, memory_format=memory_format)


def _check_device(input: Node, device: Any) -> None:
    wanted = input.device if device is None else torch.device(device)
    if wanted.type != input.device.type or wanted.index not in (None, input.device.index or 0):
        raise FuseError(f"a move from {input.device} to {wanted} cannot be fused")


def to(
    graph: Graph, input: Node, dtype: Any = None, *, device: Any = None, memory_format: Any = None
) -> Node:
    _check_device(graph._node(input), device)
    if not isinstance(dtype, torch.dtype | None):
        raise FuseError(f"dtype is {dtype!r}")
    cast = graph.cast(input, dtype or input.dtype)
    return cast if memory_format is None else clone(graph, cast, memory_format=memory_format)


def full_like(
    graph: Graph,
    input: Node,
    fill_value: Operand,
    *,
    dtype: Any = None,
    device: Any = None,
    memory_format: Any = None,
) -> Node:
    like = clone(graph, input, memory_format=memory_format)
    _check_device(input, device)
    values = graph.broadcast(graph.cast(fill_value, dtype or input.dtype), like.sizes)
    return graph._laid_out(values, like.strides, input.device)


def assign(graph: Graph, target: Node, value: Node) -> Node:
    """What `target` holds after an in-place operation whose plain form gave `value`."""
    if not agree(value.sizes, target.sizes):
        raise FuseError(f"a result of shape {list(value.sizes)} does not fit {list(target.sizes)}")
    if not torch.can_cast(value.dtype, target.dtype):
        raise FuseError(f"a result of {name_of(value.dtype)} does not fit {name_of(target.dtype)}")
    return graph._laid_out(graph.cast(value, target.dtype), dense_strides(target.sizes, [target]))
