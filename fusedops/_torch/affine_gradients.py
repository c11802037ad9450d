"""Derivatives of the ops that have the affine form, in reverse and forward mode."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedops._core.affine import Affine
from fusedops._core.dtypes import WIDE_FLOATS, round_once
from fusedops._ops.registry import Op
from fusedops._runtime import private

_ops = torch.ops.fusedops


def _centred(call: Affine) -> Tensor:
    """x - zero. For blocks our op does it, without a copy of the zero points as large as x."""
    if call.blocks is None or call.zero is None:
        return call.centred()
    ones = torch.ones_like(call.scale, dtype=call.compute)
    return _ops.dequantize_per_block(call.x, ones, call.zero, call.blocks, call.compute)


def _gradient(call: Affine, position: int, grad: Tensor) -> Tensor:
    operand: Any = call[position]
    if position == 0 and operand.dtype in WIDE_FLOATS and operand.shape == grad.shape:
        scale_mul = _ops.scale_mul_tensor if isinstance(call.scale, Tensor) else _ops.scale_mul
        return scale_mul(grad, call.scale, operand.dtype)
    grad = grad.to(call.compute)
    if position == 2:  # a zero point is used with one scale only
        total = -call.collect(2, grad) * call.scale.to(grad.device, call.compute).reshape(
            operand.shape
        )
    else:
        total = call.collect(
            position, grad * (_centred(call) if position else call.factor(grad.shape))
        )
    return total.to(operand.device, operand.dtype)


def _saved_call(ctx: Any) -> Affine:
    saved = zip(ctx.saved_tensors, ctx.call, strict=False)
    return Affine(*(plain if tensor is None else tensor for tensor, plain in saved), *ctx.call[3:])


class AffineFunction(private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, op: Op, hidden_from_autograd: list[Tensor], *args: Any) -> Tensor:
        (result,) = hidden_from_autograd
        call = op.as_affine(args, result.dtype)
        tensors = [value if isinstance(value, Tensor) else None for value in call[:3]]
        ctx.save_for_forward(*tensors)
        if not ctx.needs_input_grad[3]:  # only the scale's gradient reads x, which may be large
            tensors[0] = call.x.new_empty(()).expand(call.x.shape)
        ctx.save_for_backward(*tensors)
        ctx.call = (None, None if tensors[1] is not None else call.scale, None, *call[3:])
        ctx.shape = result.shape
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (grad,), call = grads, _saved_call(ctx)
        return (
            None,
            None,
            *(
                _gradient(call, position, grad) if needed and grad is not None else None
                for position, needed in enumerate(ctx.needs_input_grad[2:])
            ),
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        call, terms = _saved_call(ctx), []
        for position, tangent in enumerate(tangents[2:]):
            if tangent is not None:
                slope = _centred(call) if position == 1 else call.factor(ctx.shape)
                term = call.spread(position, tangent, ctx.shape) * slope
                terms.append(-term if position == 2 else term)
        return round_once(sum(terms[1:], terms[0]).expand(ctx.shape), call.out_dtype)
