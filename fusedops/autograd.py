"""Gradients of the affine ops, in reverse and forward mode.

The stable ABI cannot read `requires_grad`, so this part of a call has to be Python. Inference mode
skips it; other calls that need no gradient take the shortest route back into C++.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from .affine import Affine
from .dtypes import WIDE_FLOATS, round_once
from .runtime.frames import runs_uncompiled

if TYPE_CHECKING:
    from .registry import Op

_C: Any = torch._C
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


class AffineFunction(_SingleLevelFunction):
    """Single-level, like a built-in op's formula, so that it also works under `torch.func`."""

    @staticmethod
    def forward(ctx: Any, op: Op, below: Callable[..., Tensor], *args: Any) -> Tensor:
        # Transforms further down still need to see this call.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            result = below(*args)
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


def kernels_of(op: Op) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The Autograd kernels of the default and the `.out` overload."""
    redispatch = op.overloads.default._handle.redispatch_boxed
    redispatch_out = op.overloads.out._handle.redispatch_boxed
    after_autograd, guard = _C._after_autograd_keyset, _C._AutoDispatchBelowAutograd
    grad_enabled, any_requires_grad = torch.is_grad_enabled, _C._any_requires_grad
    backend_of = _plain_backends()

    @runs_uncompiled
    def default(keys: Any, *args: Any) -> Tensor:
        needs_graph = forward_ad._current_level >= 0 or (
            grad_enabled() and any_requires_grad(*args)
        )
        if not needs_graph and (backend := backend_of.get(keys.raw_repr())):
            return redispatch(backend, *args)

        def below(*values: Any) -> Tensor:
            with guard():
                return redispatch(keys & after_autograd, *values)

        if not needs_graph:
            return below(*args)
        with enable_single_level_autograd_function():
            return AffineFunction.apply(op, below, *args)  # type: ignore[attr-defined]

    @runs_uncompiled
    def into(keys: Any, *args: Any, out: Tensor) -> Tensor:
        if grad_enabled() and any_requires_grad(out, *args):
            raise RuntimeError(
                f"{op.name}: out= does not support gradients, but an argument requires one"
            )
        with guard():
            return redispatch_out(keys & after_autograd, *args, out=out)

    return default, into


def _plain_backends() -> dict[int, Any]:
    """By dispatch keys: the calls whose next stop is our C++, which needs no guard."""
    key, keys = _C.DispatchKey, _C.DispatchKeySet
    cpu, cuda = keys(key.CPU), keys(key.CUDA)
    return {
        (cpu | keys(key.AutogradCPU)).raw_repr(): cpu,
        (cuda | keys(key.AutogradCUDA)).raw_repr(): cuda,
    }
