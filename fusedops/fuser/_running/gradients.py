"""Gradients of a fused function: those of the user's own calls, repeated in eager."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._runtime import private
from fusedops._runtime.frames import runs_uncompiled
from fusedops._runtime.jit import warn_of_reference

from .._caches import keep
from .._calls.program import differentiable_results, parse, run_eagerly

_differentiable: dict[Any, list[bool]] = {}


def _which_require_grad(text: str, tensors: Sequence[Tensor], numbers: Any) -> list[bool]:
    kinds = ((tensor.dtype, tensor.dim(), tensor.requires_grad) for tensor in tensors)
    key = (text, torch.get_default_dtype(), *kinds)
    found = _differentiable.get(key)
    return found or keep(
        _differentiable, key, differentiable_results(parse(text), tensors, *numbers)
    )


class _Recomputing(private.SingleLevelFunction):
    """For ordinary reverse mode. It saves only the inputs, and repeats the calls in backward."""

    @staticmethod
    def forward(
        ctx: Any, kernel: Callable[[], list[Tensor]], text: str, numbers: Any, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        results = kernel()
        flags = _which_require_grad(text, tensors, numbers)
        ctx.mark_non_differentiable(
            *(result for result, flag in zip(results, flags, strict=True) if not flag)
        )
        ctx.save_for_backward(*tensors)
        ctx.text, ctx.numbers = text, numbers
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @runs_uncompiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed, twice = ctx.needs_input_grad[3:], torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            # A view each, so that a tensor that was passed twice is not counted twice.
            tensors = [
                tensor.view_as(tensor) if wanted else tensor
                for tensor, wanted in zip(ctx.saved_tensors, needed, strict=True)
            ]
            results = run_eagerly(parse(ctx.text), tensors, *ctx.numbers)
        pairs = [
            (result, grad)
            for result, grad in zip(results, grads, strict=True)
            if grad is not None and result.requires_grad
        ]
        if not pairs:
            return (None,) * (3 + len(needed))
        leaves = [tensor for tensor, wanted in zip(tensors, needed, strict=True) if wanted]
        outputs, weights = zip(*pairs, strict=True)
        found = iter(
            torch.autograd.grad(outputs, leaves, weights, create_graph=twice, allow_unused=True)
        )
        return None, None, None, *(next(found) if wanted else None for wanted in needed)


class _Substituting(private.SingleLevelFunction):
    """The kernel's result, with the derivatives of eager's.

    For forward mode and `torch.func`, whose levels are gone by the time that backward runs.
    """

    @staticmethod
    def forward(ctx: Any, eager: Tensor, hidden_from_autograd: list[Tensor]) -> Tensor:
        return hidden_from_autograd[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[0].clone()  # eager's result may be a view of an input, and ours is not


@runs_uncompiled
def with_gradients(
    op: Any, keys: Any, text: str, tensors: list[Tensor], *numbers: Any
) -> list[Tensor]:
    """The Autograd kernel of the op that runs a program."""
    if private.MOVED:
        warn_of_reference("fuse", f"a private name of torch has moved ({private.MOVED})")
        return [result.clone() for result in run_eagerly(parse(text), tensors, *numbers[:3])]

    def kernel() -> list[Tensor]:
        return private.call_below_autograd(op, keys, text, tensors, *numbers)

    if not private.has_tangent(*tensors):
        if not (torch.is_grad_enabled() and private.any_requires_grad(*tensors)):
            return kernel()
        if not private.are_transforms_active():
            arguments = (kernel, text, numbers[:3], *tensors)
            return list(private.apply_at_this_level(_Recomputing, *arguments))
    return [
        private.apply_at_this_level(_Substituting, eager.to(ours.dtype), [ours])
        for ours, eager in zip(
            kernel(), run_eagerly(parse(text), tensors, *numbers[:3]), strict=True
        )
    ]
