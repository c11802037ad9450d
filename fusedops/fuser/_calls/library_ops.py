"""fusedops' own ops inside a fused function."""

from __future__ import annotations

from typing import Any

import torch

from fusedops._core.affine import LARGEST_ZERO, Affine
from fusedops._ops.chain import DTYPE_BY_NAME
from fusedops._ops.quantize import limits_of
from fusedops._ops.registry import ELEMENTWISE_OPS, OPS, Op

from .._errors import FuseError
from .._graph.nodes import Graph, Node, Operand, Pick, is_number
from . import reductions


def clamp(
    graph: Graph, input: Node, min: Operand | None = None, max: Operand | None = None
) -> Node:
    if min is None and max is None:
        raise FuseError("min and max are both None")
    raised = input if min is None else graph.apply("maximum", input, min)
    return raised if max is None else graph.apply("minimum", raised, max)


def _checked(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, list[Any], list[Any]]:
    """Runs the op's checks. Gives their result, then the arguments as meta tensors and as nodes."""

    def stand_in(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(stand_in, value))
        if not isinstance(value, Node):
            return int(value) if isinstance(value, torch.SymInt) else value
        return 1 if is_number(value) else torch.empty(value.sizes, dtype=value.dtype, device="meta")

    values = list((op.named(args) | kwargs).values())
    try:
        return *op.checked(tuple(map(stand_in, values)), None), values
    except RuntimeError as error:
        raise FuseError(str(error).removeprefix(f"{op.name}: ")) from None


def _quantized(graph: Graph, value: Node, zero: Node | None, call: Affine) -> Node:
    def nan_to_zero(node: Node) -> Node:
        return graph.apply("where", graph.apply("eq", node, node), node, 0.0)

    is_integer = not call.out_dtype.is_floating_point
    if is_integer:
        value = graph.apply("round", nan_to_zero(value))
    if zero is not None:
        zero = clamp(graph, nan_to_zero(zero), -LARGEST_ZERO, LARGEST_ZERO)
        zero = graph.apply("round", zero) if is_integer else zero
        value = graph.apply("sub", value, graph.apply("sub", 0.0, zero))  # keeps a -0.0
    return graph.cast(clamp(graph, value, *map(float, call.limits or ())), call.out_dtype)


def affine(op: Op, graph: Graph, *args: Any, **kwargs: Any) -> Node:
    if op.with_tensor_scale and isinstance(args[1], Node) and not is_number(args[1]):
        op = ELEMENTWISE_OPS[op.with_tensor_scale]
    result, stand_ins, values = _checked(op, args, kwargs)
    call, shape = op.as_affine(tuple(stand_ins), result.dtype), tuple(result.shape)

    def operand(position: int) -> Node:
        node = graph.cast(values[position], call.compute)
        if not node.sizes:
            return node
        picks = [Pick(None)] * len(node.sizes)
        for axis, (dim, block) in call.axes(position, len(shape)).items():
            picks[dim] = Pick(axis, block=block)
        return graph._view(node, shape, picks)

    if call.limits:
        zero = None if call.zero is None else operand(2)
        return _quantized(graph, graph.apply("quantizing_div", operand(0), operand(1)), zero, call)
    centred = operand(0) if call.zero is None else graph.apply("sub", operand(0), operand(2))
    return graph._cast(graph.apply("mul", centred, operand(1)), result.dtype, "once")


def cast_floordiv(graph: Graph, *args: Any, **kwargs: Any) -> Node:
    x, divisors, names = _checked(ELEMENTWISE_OPS["cast_floordiv"], args, kwargs)[2]
    for divisor, name in zip(divisors, names, strict=True):
        is_float8 = x.dtype.is_floating_point and x.dtype.itemsize == 1
        quotient = graph.apply(
            "floor_divide", graph.cast(x, torch.float32) if is_float8 else x, divisor
        )
        x = graph.cast(graph.cast(quotient, x.dtype), DTYPE_BY_NAME[name])
    return x


def dynamic_scales(graph: Graph, *args: Any) -> Node:
    x, block_size, *target = _checked(OPS["quantize_dynamic"], args, {})[2]
    return reductions.dynamic_scales(graph, x, block_size, limits_of(*target)[1])
