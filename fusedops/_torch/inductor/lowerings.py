"""The ops as Inductor loops, which fuse with their neighbours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch._inductor import config
from torch._inductor.ir import IRNode, Pointwise
from torch._inductor.lowering import fallback_handler, lowerings, register_lowering
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv

from fusedops._core.affine import Affine
from fusedops._core.division import wrap
from fusedops._core.dtypes import name_of, rounded_number
from fusedops._ops.chain import DTYPE_BY_NAME
from fusedops._ops.quantize import limits_of
from fusedops._ops.registry import OPS, Op, as_tuple

from .. import named_dtype
from . import policy, warn_of_moved_api
from .arithmetic import Arithmetic, Value

Loop = Callable[[Sequence[sympy.Expr]], Value]


def _loader(operand: Any, position: int, arithmetic: Arithmetic) -> Loop:
    """Loads an operand's own dtype: a fused producer would otherwise pass on extra precision."""
    load, dtype = operand.make_loader(), operand.get_dtype()
    source: Any = V.graph.current_node.args[position]
    is_stored = policy.source_of(source).op == "placeholder"
    if is_stored or dtype not in (torch.float16, torch.bfloat16):
        return load
    return lambda index: arithmetic.round(
        arithmetic.widen(load(index), dtype, torch.float32), dtype
    )


def _affine_operand(call: Affine, position: int, rank: int, arithmetic: Arithmetic) -> Loop:
    operand: Any = call[position]
    if isinstance(operand, int | float):
        number = rounded_number(operand, call.compute)
        return lambda index: ops.constant(number, call.compute)
    load, axes = _loader(operand, position, arithmetic), call.axes(position, rank)

    def at(index: Sequence[sympy.Expr]) -> Value:
        place = [sympy.S.Zero] * len(operand.shape)
        for axis, (dim, block) in axes.items():
            place[dim] = FloorDiv(index[axis], block)
        return arithmetic.widen(load(place), operand.dtype, call.compute)

    return at


def _affine_loop(call: Affine, rank: int, arithmetic: Arithmetic) -> Loop:
    x, scale = (_affine_operand(call, position, rank, arithmetic) for position in (0, 1))
    zero = None if call.zero is None else _affine_operand(call, 2, rank, arithmetic)

    def loop(index: Sequence[sympy.Expr]) -> Value:
        value = x(index)
        if call.limits:
            offset = zero(index) if zero else None
            return arithmetic.quantize(value, scale(index), offset, call.out_dtype, call.limits)
        if zero:
            value = arithmetic.binary("sub", value, zero(index), call.compute)
        value = arithmetic.binary("mul", value, scale(index), call.compute)
        return arithmetic.cast(value, call.compute, call.out_dtype)

    return loop


def _chain_loop(x: Any, divisors: list[int], dtypes: list[str], arithmetic: Arithmetic) -> Loop:
    load = _loader(x, 0, arithmetic)

    def loop(index: Sequence[sympy.Expr]) -> Value:
        value, dtype = load(index), x.get_dtype()
        for divisor, name in zip(divisors, dtypes, strict=True):
            value = arithmetic.floor_divide(value, wrap(divisor, dtype), dtype)
            value, dtype = arithmetic.cast(value, dtype, DTYPE_BY_NAME[name]), DTYPE_BY_NAME[name]
        return value

    return loop


def _as_loop(op: Op, args: tuple[Any, ...]) -> Any:
    result = V.graph.current_node.meta["val"]
    arithmetic = Arithmetic(on_gpu=result.device.type == "cuda")
    ranges = list(args[0].get_size())
    if op.affine:
        call, rank = op.as_affine(args, result.dtype), result.dim()
        ranges = [sympy.S.One] * (rank - len(ranges)) + ranges
        if call.axis is None and call.blocks is None and isinstance(call.scale, IRNode):
            broadcast = list(call.scale.get_size())
            for axis, (dim, _) in call.axes(1, rank).items():
                ranges[axis] = broadcast[dim] if ranges[axis] == 1 else ranges[axis]
        loop = _affine_loop(call, rank, arithmetic)
    else:
        x, divisors, dtypes = args
        loop = _chain_loop(x, divisors, dtypes, arithmetic)
    lowered = Pointwise.create(
        device=result.device, dtype=result.dtype, inner_fn=loop, ranges=ranges
    )
    lowered.get_read_names()  # runs the loop's body, so that a failure shows while we can recover
    if "block_size" in op.named(args) and not arithmetic.on_gpu:
        lowered.realize()  # inlined into a slice, whole blocks could become ragged ones
    return lowered


def _as_reduction(op: Op, args: tuple[Any, ...]) -> tuple[Any, Any]:
    """quantize_dynamic along the last axis. Inductor makes one kernel of its three loops."""
    x, blocks, dtype, *bounds = op.named(args).values()
    device, limits = x.get_device(), limits_of(dtype, *bounds)
    arithmetic = Arithmetic(on_gpu=device.type == "cuda")
    *outer, width = shape = x.get_size()
    is_one = V.graph.sizevars.statically_known_leq(width, blocks[-1])
    grouped = [*outer, *((1, width) if is_one else (FloorDiv(width, blocks[-1]), blocks[-1]))]
    stored = _loader(x, 0, arithmetic)

    def loop(dtype: torch.dtype, ranges: Sequence[Any], body: Loop) -> Any:
        ranges = list(map(sympy.sympify, ranges))
        return Pointwise.create(device=device, dtype=dtype, inner_fn=body, ranges=ranges)

    def load(index: Sequence[sympy.Expr]) -> Value:
        value = stored([*index[:-2], index[-2] * grouped[-1] + index[-1]])
        return arithmetic.widen(value, x.get_dtype(), torch.float32)

    sizes = loop(torch.float32, grouped, lambda index: ops.abs(load(index)))
    largest = lowerings[torch.ops.aten.amax.default](sizes, [len(shape)]).make_loader()

    def scale(index: Sequence[sympy.Expr]) -> Value:
        return arithmetic.scale_for(largest(index[: len(shape)]), limits[1])

    q = loop(
        dtype, grouped, lambda at: arithmetic.quantize(load(at), scale(at), None, dtype, limits)
    )
    q.realize()  # in the grouped shape, which is the reduction's
    return lowerings[torch.ops.aten.view.default](q, shape), loop(
        torch.float32, grouped[:-1], scale
    )


def _off_the_host(values: Sequence[Any]) -> list[Any]:
    """A CUDA graph would keep the value that a 0-dim CPU tensor had when it was captured."""
    device = as_tuple(V.graph.current_node.meta["val"])[0].device
    if device.type != "cuda" or not config.triton.cudagraphs:
        return list(values)
    to_device = lowerings[torch.ops.prims.device_put.default]
    return [
        to_device(value, device)
        if isinstance(value, IRNode) and value.get_device() != device
        else value
        for value in values
    ]


def _call(overload: Any, *args: Any) -> Any:
    return fallback_handler(overload, add_to_fallback_set=False)(*args)


def _lower(op: Op, *args: Any, **kwargs: Any) -> Any:
    try:
        if op.lowering and policy.should_lower(V.graph.current_node):
            return _as_reduction(op, args) if op.lowering == "reduction" else _as_loop(op, args)
    except Exception as error:
        warn_of_moved_api(error)
    named, dtype = op.named(args) | kwargs, str(op.dtype_argument)
    if V.graph.aot_mode and named_dtype.NEEDED_BY_AOT_INDUCTOR and named.get(dtype):
        named[dtype] = name_of(named[dtype])
        return _call(named_dtype.op_for(op), *named.values())
    return _call(op.overloads.default, *_off_the_host(list(named.values())))


def _lower_fused(
    text: str, tensors: Any, sizes: Any, integers: Any, reals: Any, autotune: bool
) -> Any:
    """A C++ wrapper loses the type of an empty list, and a program ignores spare numbers."""
    numbers = (sizes or [0], integers or [0], reals or [0.0])
    arguments = (text, _off_the_host(tensors), *numbers, autotune)
    if V.graph.cpp_wrapper and not V.graph.aot_mode and len(V.graph.current_node.meta["val"]) == 1:
        return [_call(torch.ops._fusedops.fused_one.default, *arguments)]
    return _call(torch.ops._fusedops.fused.default, *arguments)


def register() -> None:
    for op in OPS.values():
        if not op.writes:  # Inductor's own fallback keeps track of writes
            register_lowering(op.overloads.default, type_promotion_kind=None)(partial(_lower, op))
    register_lowering(torch.ops._fusedops.fused.default, type_promotion_kind=None)(_lower_fused)
