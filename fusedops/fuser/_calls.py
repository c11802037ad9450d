"""The PyTorch calls that a fused function may make, each as a way to add nodes to a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops._core.affine import LARGEST_ZERO, Affine
from fusedops._core.symbolic import surely
from fusedops._ops.chain import DTYPE_BY_NAME
from fusedops._ops.registry import ELEMENTWISE_OPS, Op
from fusedops._ops.scale import scale_mul

from ._errors import FuseError
from ._graph import AS_NUMBER, Graph, Node, Operand, Pick, is_number, normalize_axis
from ._operations import OPERATIONS


class Call(NamedTuple):
    build: Callable[..., Node]  # takes the graph, then the call's own arguments
    eager: Callable[..., Tensor]  # gives the gradient
    structural: bool = False  # its integers are sizes and axes, not operands
    differentiable: bool = True  # a float result passes a gradient on


def _unary(name: str, graph: Graph, input: Node) -> Node:
    return graph.apply(name, input)


def _binary(name: str, graph: Graph, input: Operand, other: Operand) -> Node:
    return graph.apply(name, input, other)


def _activation(name: str, graph: Graph, input: Node, inplace: bool = False) -> Node:
    if inplace:
        raise FuseError("inplace=True mutates a tensor")
    return graph.apply(name, input)


def _gelu(graph: Graph, input: Node, approximate: str = "none") -> Node:
    if approximate not in ("none", "tanh"):
        raise FuseError(f"approximate is {approximate!r}, but must be 'none' or 'tanh'")
    return graph.apply("gelu" if approximate == "none" else "gelu_tanh", input)


def _div(graph: Graph, input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode not in (None, "floor"):
        raise FuseError(f"rounding_mode={rounding_mode!r} is not supported")
    return graph.apply("div" if rounding_mode is None else "floor_divide", input, other)


def _pow(graph: Graph, input: Node, exponent: Any) -> Node:
    if type(exponent) is not int or exponent != 2:
        raise FuseError("only the integer 2 is supported as an exponent")
    return graph.apply("square", input)


def _clamp(
    graph: Graph, input: Node, min: Operand | None = None, max: Operand | None = None
) -> Node:
    if min is None and max is None:
        raise FuseError("min and max are both None")
    raised = input if min is None else graph.apply("maximum", input, min)
    return raised if max is None else graph.apply("minimum", raised, max)


def _clamp_eagerly(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """Eager takes two numbers, or two tensors on one device. A changing number is a CPU tensor."""
    min, max = (own.to(input.device) if isinstance(own, Tensor) else own for own in (min, max))
    if min is None or max is None or isinstance(min, Tensor) == isinstance(max, Tensor):
        return torch.clamp(input, min, max)
    return input.clamp(min=min).clamp(max=max)


def _extreme(name: str, graph: Graph, input: Node, other: Any = None, **reducing: Any) -> Node:
    if reducing or not isinstance(other, Node) or is_number(other):
        raise FuseError("a reduction is not elementwise")
    return graph.apply(name, input, other)


def _logical(name: str, graph: Graph, input: Node, other: Node) -> Node:
    return graph.apply(name, graph.cast(input, torch.bool), graph.cast(other, torch.bool))


def _bitwise_not(graph: Graph, input: Node) -> Node:
    return (
        graph.apply("eq", input, False)
        if input.dtype == torch.bool
        else graph.apply("bitwise_not", input)
    )


def _to(graph: Graph, input: Node, dtype: Any) -> Node:
    if not isinstance(dtype, torch.dtype):
        raise FuseError("only a change of dtype is supported")
    return graph.cast(input, dtype)


def _listed(values: Sequence[Any]) -> list[Any]:
    """Sizes and axes come spread out or as one sequence."""
    listed = list(values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values)
    if not all(isinstance(value, int | torch.SymInt) for value in listed):
        raise FuseError("sizes and axes must be integers")
    return listed


def _expand(graph: Graph, input: Node, *sizes: Any, size: Sequence[int] = ()) -> Node:
    wanted = _listed(sizes or [size])
    own = [-1] * (len(wanted) - len(input.sizes)) + list(input.sizes)
    return graph.broadcast(
        input, [old if surely(new == -1) else new for new, old in zip(wanted, own, strict=False)]
    )


def _permute(graph: Graph, input: Node, *axes: Any, dims: Sequence[int] = ()) -> Node:
    return graph.permute(input, _listed(axes or [dims]))


def _transpose(graph: Graph, input: Node, dim0: int, dim1: int) -> Node:
    axes = list(range(len(input.sizes)))
    first, second = (normalize_axis(dim, max(len(axes), 1)) for dim in (dim0, dim1))
    return graph.permute(input, [{first: second, second: first}.get(axis, axis) for axis in axes])


def _unsqueeze(graph: Graph, input: Node, dim: int) -> Node:
    axes: list[int | None] = list(range(len(input.sizes)))
    axes.insert(normalize_axis(dim, len(axes) + 1), None)
    return graph.permute(input, axes)


def _bound(bound: Any, default: int, size: int) -> int:
    if bound is None:
        return default
    if surely(bound < 0):
        return 0 if surely(bound + size < 0) else torch.sym_max(bound + size, 0)
    return bound if surely(bound <= size) else torch.sym_min(bound, size)


def _index(graph: Graph, input: Node, index: Any) -> Node:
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


def _checked(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, list[Any], list[Any]]:
    """Runs the op's own checks on tensors without data. Returns their result, and both forms."""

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
        zero = _clamp(graph, nan_to_zero(zero), -LARGEST_ZERO, LARGEST_ZERO)
        zero = graph.apply("round", zero) if is_integer else zero
        value = graph.apply("sub", value, graph.apply("sub", 0.0, zero))  # keeps a -0.0
    return graph.cast(_clamp(graph, value, *map(float, call.limits or ())), call.out_dtype)


def _affine(op: Op, graph: Graph, *args: Any, **kwargs: Any) -> Node:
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
        return _quantized(graph, graph.apply("div", operand(0), operand(1)), zero, call)
    centred = operand(0) if call.zero is None else graph.apply("sub", operand(0), operand(2))
    return graph._cast(graph.apply("mul", centred, operand(1)), result.dtype, "once")


def _cast_floordiv(graph: Graph, *args: Any, **kwargs: Any) -> Node:
    x, divisors, names = _checked(ELEMENTWISE_OPS["cast_floordiv"], args, kwargs)[2]
    for divisor, name in zip(divisors, names, strict=True):
        is_float8 = x.dtype.is_floating_point and x.dtype.itemsize == 1
        quotient = graph.apply(
            "floor_divide", graph.cast(x, torch.float32) if is_float8 else x, divisor
        )
        x = graph.cast(graph.cast(quotient, x.dtype), DTYPE_BY_NAME[name])
    return x


CALLS: dict[str, Call] = {
    **{
        name: Call(partial(_unary if row.arity == 1 else _binary, name), getattr(torch, name))
        for name, row in OPERATIONS.items()
        if row.arity < 3 and hasattr(torch, name)
    },
    "relu": Call(partial(_activation, "relu"), F.relu),
    "silu": Call(partial(_activation, "silu"), F.silu),
    "gelu": Call(_gelu, F.gelu),
    "div": Call(_div, torch.div),
    "pow": Call(_pow, torch.pow, structural=True),
    "min": Call(partial(_extreme, "minimum"), torch.min),
    "max": Call(partial(_extreme, "maximum"), torch.max),
    "clamp": Call(_clamp, _clamp_eagerly),
    "clamp_min": Call(lambda graph, input, min: _clamp(graph, input, min), _clamp_eagerly),
    "clamp_max": Call(
        lambda graph, input, max: _clamp(graph, input, None, max),
        lambda input, max: _clamp_eagerly(input, None, max),
    ),
    "where": Call(
        lambda graph, condition, input, other: graph.apply("where", condition, input, other),
        torch.where,
    ),
    "isnan": Call(lambda graph, input: graph.apply("ne", input, input), torch.isnan),
    "bitwise_not": Call(_bitwise_not, torch.bitwise_not),
    "logical_not": Call(
        lambda graph, input: _bitwise_not(graph, graph.cast(input, torch.bool)), torch.logical_not
    ),
    **{
        f"logical_{name}": Call(
            partial(_logical, f"bitwise_{name}"), getattr(torch, f"logical_{name}")
        )
        for name in ("and", "or", "xor")
    },
    "to": Call(_to, Tensor.to),
    "expand": Call(_expand, Tensor.expand, structural=True),
    "permute": Call(_permute, Tensor.permute, structural=True),
    "transpose": Call(_transpose, torch.transpose, structural=True),
    "unsqueeze": Call(_unsqueeze, torch.unsqueeze, structural=True),
    "contiguous": Call(
        lambda graph, input: graph._contiguous(graph._node(input)), Tensor.contiguous
    ),
    "getitem": Call(_index, getitem, structural=True),
    "cat": Call(lambda graph, tensors, dim=0: graph.cat(tensors, dim), torch.cat, structural=True),
    "cast_floordiv": Call(_cast_floordiv, torch.ops.fusedops.cast_floordiv, differentiable=False),
    # A Python float that a compiler passes in a 0-dim tensor, so as not to fix its value.
    "as_number": Call(
        lambda graph, input: graph._cast(input, torch.float64, AS_NUMBER), torch.positive
    ),
    **{
        op.name: Call(
            partial(_affine, op),
            scale_mul if op.with_tensor_scale else op.overloads,
            structural=not op.with_tensor_scale,
            differentiable=op.gradient is not None,
        )
        for op in ELEMENTWISE_OPS.values()
        if op.affine
    },
}

ALIASES = {
    "absolute": "abs",
    "broadcast_to": "expand",
    "clip": "clamp",
    "concat": "cat",
    "divide": "div",
    "multiply": "mul",
    "negative": "neg",
    "subtract": "sub",
    "true_divide": "div",
}
