"""`(x.to(a) - zero) * scale`, with an optional last cast: dequantize, and cast-scale-cast."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from fusedops._core.affine import WHOLE_AXIS
from fusedops._core.dtypes import (
    QUANTIZED,
    WIDE_FLOATS,
    ZERO_POINTS,
    Span,
    compute_dtype,
    exact_integers,
    holds,
    name_of,
    rounded_number,
)

from ..policy import is_freshly_mapped, source_of
from .exactness import Steps
from .graph import (
    CAST,
    Emitter,
    Match,
    dtype_of,
    fills,
    is_call,
    is_tensor,
    known_equal,
    peel_views,
    same_layout,
    tensor_of,
)

aten, ours = torch.ops.aten, torch.ops.fusedops


def _is_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) <= 2**53)


def uncast(value: Any) -> Any:
    """What a value was before any casts that changed nothing."""
    while is_call(value, CAST) and holds(dtype_of(value), dtype_of(value.args[0])):
        value = value.args[0]
    return value


def span_of(zero: Any) -> Span | None:
    if not is_tensor(zero):
        return Span(int(zero), int(zero)) if float(zero).is_integer() else None
    return None if dtype_of(zero).is_floating_point else exact_integers(dtype_of(zero))


def match_affine(root: Node) -> Match | None:
    product, views = peel_views(root.args[0]) if is_call(root, CAST) else (root, [])
    if not is_call(product, aten.mul.Tensor) or (product is not root and len(product.users) > 1):
        return None
    first, second = product.args
    casts_last = product is not root
    match = _match(product, first, second, dtype_of(root), casts_last) or _match(
        product, second, first, dtype_of(root), casts_last
    )
    if match is None or not casts_last:
        return match

    def build(emit: Emitter) -> Node:
        result = match.build(emit)
        return emit.views(result, views) if same_layout(result, product) else result

    return Match([*match.nodes, *views, root], build)


def _faults_pages(x: Node, product: Node) -> bool:
    """Inductor cannot overwrite an input, and the memory that it maps instead has small pages."""
    pointwise = torch.Tag.pointwise
    return (
        tensor_of(product).is_cpu
        and is_freshly_mapped(product)
        and source_of(x).op == "placeholder"
        and all(
            user.op == "output" or pointwise in getattr(user.target, "tags", ())
            for user in product.users
        )
    )


def _match(product: Node, x: Any, scale: Any, dtype: torch.dtype, casts_last: bool) -> Match | None:
    nodes = [product]
    zero: Any = None
    difference = None
    if is_call(x, aten.sub.Tensor) and not x.kwargs and len(x.args) == 2:
        nodes.insert(0, x)
        difference, x, zero = dtype_of(x), x.args[0], uncast(x.args[1])
        if not (dtype_of(zero) in ZERO_POINTS if is_tensor(zero) else _is_number(zero)):
            return None
    if not is_tensor(x) or not (is_tensor(scale) or _is_number(scale)):
        return None
    if not fills(x, product) or (is_tensor(scale) and fills(scale, product)):
        return None  # not a scaling, but an outer product or one of equals, as in a backward pass
    cast, views = peel_views(x)
    cast_first = (
        is_call(cast, CAST)
        and (dtype_of(cast) == compute_dtype(dtype_of(product)) or uncast(cast) is not cast)
        and (not views or same_layout(cast, cast.args[0]))
    )
    if cast_first:
        nodes, x = [cast, *views, *nodes], cast.args[0]
    else:
        views = []
    if is_tensor(scale) and dtype_of(uncast(scale)).is_floating_point:
        scale = uncast(scale)

    # Other float products gain nothing, and may be part of one of Inductor's own patterns.
    gains = (cast_first and casts_last) or (not is_tensor(scale) and _faults_pages(x, product))
    scales_floats = dtype_of(x) in WIDE_FLOATS and zero is None and gains
    if not (dtype_of(x) in QUANTIZED or scales_floats):
        return None
    parameters = [tensor_of(value) for value in (scale, zero) if is_tensor(value)]
    if any(tensor.device != tensor_of(product).device for tensor in [tensor_of(x), *parameters]):
        return None
    has_scalar_tensor = any(tensor.dim() == 0 for tensor in parameters)
    steps = Steps(
        dtype_of(x),
        difference,
        None if zero is None else span_of(zero),
        dtype_of(scale) if is_tensor(scale) else None,
        dtype_of(product),
        dtype,
    )
    if steps.round_as_we_do():
        return Match(
            nodes, lambda emit: build_affine(emit.views(x, views), scale, zero, dtype, emit)
        )
    # CPU and GPU narrow a 0-dim operand differently.
    operands = [dtype_of(x), *(tensor.dtype for tensor in parameters)]
    if zero is None or has_scalar_tensor or not steps.can_be_fused(operands):
        return None
    return Match(nodes, lambda emit: _build_fused(emit.views(x, views), scale, zero, steps, emit))


def _build_fused(x: Node, scale: Any, zero: Any, steps: Steps, emit: Emitter) -> Node:
    """One kernel that rounds at each step, as eager does and Inductor's own would not."""
    tensors: list[Node] = []
    numbers: dict[type, list[Any]] = {int: [], float: []}
    calls: list[Any] = []

    def call(name: str, *arguments: Any) -> int:
        calls.append((name, arguments, ()))
        return len(calls) - 1

    def cast(value: Any, dtype: Any) -> int:
        return call("to", value, ("dtype", name_of(dtype)))

    def operand(value: Any, dtype: Any) -> Any:
        if is_tensor(value):
            tensors.append(value)
            return cast(-len(tensors), dtype)
        numbers[type(value)].append(value)
        return ("integer" if type(value) is int else "real", len(numbers[type(value)]) - 1)

    centred = call("sub", operand(x, steps.difference), operand(zero, steps.difference))
    product = call("mul", cast(centred, steps.product), operand(scale, steps.product))
    result = cast(product, steps.result)
    program = repr((1, tuple(calls), (result,)))  # version 1 of fusedops/fuser/_calls/program.py
    fused = emit(torch.ops._fusedops.fused.default, program, tensors, [], *numbers.values(), False)
    return emit(operator.getitem, fused, 0)


def build_affine(x: Node, scale: Any, zero: Any, dtype: torch.dtype, emit: Emitter) -> Node:
    """The most specific op for a scale and a zero point that broadcast to x."""
    if zero is None and not is_tensor(scale):
        return emit(ours.scale_mul.default, x, float(scale), dtype)
    if dtype_of(x) not in QUANTIZED:
        return emit(ours.scale_mul_tensor.default, x, scale, dtype)

    def as_tensor(value: Any) -> Node:
        if is_tensor(value):
            return value
        where = {"dtype": compute_dtype(dtype), "device": tensor_of(x).device}
        return emit(aten.full.default, [], rounded_number(value, compute_dtype(dtype)), **where)

    parameters = [as_tensor(value) for value in (scale, zero) if value is not None]
    rank = tensor_of(x).dim()
    axes = [_varying_axes(tensor_of(parameter), rank) for parameter in parameters]
    varying = set.union(*axes)
    if any(axis != varying for axis in axes) or len(varying) > 1:
        counts = [emit.size(x, axis) if axis in varying else 1 for axis in range(rank)]
        parameters = [emit(aten.expand.default, parameter, counts) for parameter in parameters]
    scales, zeros = (*parameters, None)[:2]
    if not varying:
        return emit(ours.dequantize_per_tensor.default, x, scales, zeros, dtype)
    if len(varying) == 1:
        return emit(ours.dequantize_per_channel.default, x, scales, zeros, min(varying), dtype)
    blocks = [1 if axis in varying else WHOLE_AXIS for axis in range(rank)]
    return emit(ours.dequantize_per_block.default, x, scales, zeros, blocks, dtype)


def _varying_axes(tensor: torch.Tensor, rank: int) -> set[int]:
    sizes = enumerate(tensor.shape, rank - tensor.dim())
    return {axis for axis, size in sizes if not known_equal([size], [1])}
