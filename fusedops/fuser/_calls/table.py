"""The PyTorch calls that a fused function may make, each as a way to add nodes to a graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops._ops.registry import ELEMENTWISE_OPS
from fusedops._ops.scale import scale_mul

from .._errors import FuseError
from .._graph.nodes import AS_NUMBER, Graph, Node, Operand, is_number, promote
from .._graph.operations import OPERATIONS
from . import library_ops, views
from .formulas import FORMULAS, TO_DECIMALS, TRUNCATED_QUOTIENT, WITH_ALPHA, power
from .library_ops import clamp
from .reductions import REDUCING


class Call(NamedTuple):
    build: Callable[..., Node]  # takes the graph, then the call's own arguments
    eager: Callable[..., Tensor]  # gives the gradient
    structural: bool = False  # its integers are sizes and axes, not operands
    differentiable: bool = True  # a float result passes a gradient on
    aliases: bool = False  # in eager, its result may share the memory of its first argument


def _view(build: Callable[..., Node], eager: Callable[..., Tensor]) -> Call:
    return Call(build, eager, structural=True, aliases=True)


def _from_torch(name: str) -> Callable[..., Tensor]:
    return next(getattr(owner, name) for owner in (F, torch, torch.special) if hasattr(owner, name))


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


def _with_alpha(
    name: str, graph: Graph, input: Operand, other: Operand, *, alpha: Any = None
) -> Node:
    if alpha is None:
        return graph.apply(name, input, other)
    plain = graph.apply(name, input, other)
    if graph._node(alpha).dtype.is_floating_point and not plain.dtype.is_floating_point:
        raise FuseError("alpha is a float, but the tensors are integers")
    return WITH_ALPHA[name].build(graph, input, other, alpha)


def _div(graph: Graph, input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode not in (None, "floor", "trunc"):
        raise FuseError(f"rounding_mode is {rounding_mode!r}, but must be 'floor', 'trunc' or None")
    if rounding_mode == "trunc":
        if promote([graph._node(input), graph._node(other)]).is_floating_point:
            return graph.apply("trunc", graph.apply("div", input, other))
        return TRUNCATED_QUOTIENT.build(graph, input, other)
    return graph.apply("div" if rounding_mode is None else "floor_divide", input, other)


def _round(graph: Graph, input: Node, *, decimals: Any = 0) -> Node:
    if not isinstance(decimals, int | torch.SymInt) or abs(int(decimals)) > 38:
        raise FuseError("decimals must be an integer from -38 to 38")
    if decimals == 0:
        return graph.apply("round", input)
    return TO_DECIMALS[bool(decimals < 0)].build(graph, input, 10.0 ** abs(int(decimals)))


def _masked_fill(graph: Graph, input: Node, mask: Node, value: Operand) -> Node:
    is_bound = not (graph._node(value).dtype.is_floating_point or input.dtype == torch.bool)
    value = value if is_bound and is_number(graph._node(value)) else graph.cast(value, input.dtype)
    return graph.apply("where", mask, value, input)


def _clamp_eagerly(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """Eager takes two numbers, or two tensors on one device. A changing number is a CPU tensor."""
    min, max = (
        bound.to(input.device) if isinstance(bound, Tensor) else bound for bound in (min, max)
    )
    if min is None or max is None or isinstance(min, Tensor) == isinstance(max, Tensor):
        return torch.clamp(input, min, max)
    return input.clamp(min=min).clamp(max=max)


def _softmax_eagerly(name: str, input: Tensor, dim: Any = None, dtype: Any = None) -> Tensor:
    return getattr(torch, name)(input, -1, dtype)


def _extreme(name: str, graph: Graph, input: Node, other: Any = None, **reducing: Any) -> Node:
    if reducing or not isinstance(other, Node) or is_number(other):
        raise FuseError("only its form for two tensors can be fused; use amax or amin")
    return graph.apply(name, input, other)


def _logical(name: str, graph: Graph, input: Node, other: Node) -> Node:
    return graph.apply(name, graph.cast(input, torch.bool), graph.cast(other, torch.bool))


def _bitwise_not(graph: Graph, input: Node) -> Node:
    return (
        graph.apply("eq", input, False)
        if input.dtype == torch.bool
        else graph.apply("bitwise_not", input)
    )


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
    **{name: Call(partial(_with_alpha, name), getattr(torch, name)) for name in WITH_ALPHA},
    **{name: Call(row.build, _from_torch(name)) for name, row in FORMULAS.items()},
    **{name: Call(build, _from_torch(name), structural=True) for name, build in REDUCING.items()},
    **{
        name: Call(REDUCING[name], partial(_softmax_eagerly, name), structural=True)
        for name in ("softmax", "log_softmax")
    },
    "pow": Call(power, torch.pow, structural=True),
    "round": Call(_round, torch.round, structural=True),
    "masked_fill": Call(_masked_fill, torch.masked_fill),
    "full_like": Call(views.full_like, torch.full_like, differentiable=False),
    "min": Call(partial(_extreme, "minimum"), torch.min),
    "max": Call(partial(_extreme, "maximum"), torch.max),
    "clamp": Call(clamp, _clamp_eagerly),
    "clamp_min": Call(lambda graph, input, min: clamp(graph, input, min), _clamp_eagerly),
    "clamp_max": Call(
        lambda graph, input, max: clamp(graph, input, None, max),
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
    "to": Call(views.to, lambda input, dtype=None, **rest: input.to(dtype=dtype, **rest)),
    "clone": Call(views.clone, torch.clone),
    "contiguous": Call(
        views.contiguous,
        lambda input, memory_format=torch.contiguous_format: input.contiguous(
            memory_format=memory_format
        ),
        aliases=True,
    ),
    "detach": Call(
        lambda graph, input: graph._laid_out(input, input.strides),
        torch.detach,
        differentiable=False,
        aliases=True,
    ),
    "assign": Call(views.assign, lambda target, value: value.to(target.dtype)),
    "expand": _view(views.expand, Tensor.expand),
    "permute": _view(views.permute, Tensor.permute),
    "transpose": _view(views.transpose, torch.transpose),
    "unsqueeze": _view(views.unsqueeze, torch.unsqueeze),
    "squeeze": _view(views.squeeze, Tensor.squeeze),
    "reshape": _view(
        views.reshape,
        lambda input, *sizes, shape=(), size=(): input.reshape(*sizes or [shape or size]),
    ),
    "flatten": _view(views.flatten, torch.flatten),
    "unflatten": _view(views.unflatten, torch.unflatten),
    "getitem": _view(views.index, getitem),
    "repeat_interleave": Call(views.repeat_interleave, torch.repeat_interleave, structural=True),
    "stack": Call(views.stack, torch.stack, structural=True),
    "cat": Call(lambda graph, tensors, dim=0: graph.cat(tensors, dim), torch.cat, structural=True),
    "cast_floordiv": Call(
        library_ops.cast_floordiv, torch.ops.fusedops.cast_floordiv, differentiable=False
    ),
    "dynamic_scales": Call(
        library_ops.dynamic_scales,
        lambda *args: torch.ops.fusedops.quantize_dynamic(*args)[1],
        structural=True,
        differentiable=False,
    ),
    # A Python float that a compiler passes in a 0-dim tensor, so as not to fix its value.
    "as_number": Call(
        lambda graph, input: graph._cast(input, torch.float64, AS_NUMBER), torch.positive
    ),
    **{
        op.name: Call(
            partial(library_ops.affine, op),
            scale_mul if op.with_tensor_scale else op.overloads,
            structural=not op.with_tensor_scale,
            differentiable=op.gradient is not None,
        )
        for op in ELEMENTWISE_OPS.values()
        if op.affine
    },
}

ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    "concatenate": "cat",
    "expit": "sigmoid",
    "fix": "trunc",
    "sgn": "sign",
    "view": "reshape",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "not_equal": "ne",
    "swapaxes": "transpose",
    "swapdims": "transpose",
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
