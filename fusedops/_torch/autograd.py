"""Gradients of the affine ops, in reverse and forward mode.

The stable ABI cannot read `requires_grad`, so this part of a call has to be Python. Inference mode
skips it; other calls that need no gradient take the shortest route back into C++.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedops._core.affine import Affine
from fusedops._core.dtypes import WIDE_FLOATS, round_once
from fusedops._ops.registry import Op
from fusedops._runtime import private
from fusedops._runtime.frames import runs_uncompiled
from fusedops._runtime.jit import warn_of_reference
from fusedops._runtime.paths import enter_reference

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


def _refuse_derivatives(op: Op, *values: Any) -> None:
    """As eager does for every `out=`."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise RuntimeError(
            f"{op.name}: out= does not support gradients, but an argument requires one"
        )
    if private.has_tangent(*tensors):
        raise NotImplementedError(
            f"{op.name}: out= does not support forward mode, but an argument has a tangent"
        )


def _plain_kernels(op: Op) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The reference, which PyTorch differentiates on its own."""

    def default(keys: Any, *args: Any) -> Tensor:
        result, _ = op.checked(args, None)
        warn_of_reference(op.name, f"a private name of torch has moved ({private.MOVED})")
        enter_reference(op.name, args[0].device)
        return op.as_affine(args, result.dtype).reference(result.shape)

    def into(keys: Any, *args: Any, out: Tensor) -> Tensor:
        _refuse_derivatives(op, out, *args)
        return op.functionalized(*args, out=out)

    return default, into


def _kernels(op: Op) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The Autograd kernels of the default and the `.out` overload."""
    plain, with_out = op.overloads.default, op.overloads.out
    redispatch, backend_of = plain._handle.redispatch_boxed, private.PLAIN_BACKENDS
    grad_enabled, any_requires_grad = torch.is_grad_enabled, private.any_requires_grad

    @runs_uncompiled
    def default(keys: Any, *args: Any) -> Tensor:
        needs_graph = forward_ad._current_level >= 0 or (
            grad_enabled() and any_requires_grad(*args)
        )
        if not needs_graph and (backend := backend_of.get(keys.raw_repr())):
            return redispatch(backend, *args)
        result = private.call_below_autograd(plain, keys, *args)
        if not needs_graph:
            return result
        return private.apply_at_this_level(AffineFunction, op, [result], *args)

    @runs_uncompiled
    def into(keys: Any, *args: Any, out: Tensor) -> Tensor:
        if forward_ad._current_level >= 0 or (grad_enabled() and any_requires_grad(out, *args)):
            _refuse_derivatives(op, out, *args)
        return private.call_below_autograd(with_out, keys, *args, out=out)

    return default, into


def register(op: Op, library: torch.library.Library) -> None:
    names = (op.name, f"{op.name}.out")
    if op.gradient:
        for name, kernel in zip(
            names, (_plain_kernels if private.MOVED else _kernels)(op), strict=True
        ):
            library.impl(name, kernel, "Autograd", with_keyset=True)
        return
    # The result requires no gradient, and the call pays nothing for autograd.
    library.impl(names[0], torch.library.fallthrough_kernel, "Autograd")
    if private.MOVED:
        library.impl(names[1], op.functionalized, "Autograd")
    else:
        library.impl(names[1], torch.library.fallthrough_kernel, "Autograd")
        # C++ tells autograd of the write, but does not see the tensors of `torch.func`.
        library.impl(names[1], op.functionalized, private.TRANSFORMS_KEY)
