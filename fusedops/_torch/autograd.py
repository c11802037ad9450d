"""Connects an op's derivatives to autograd.

The stable ABI cannot read `requires_grad`, so this part of a call has to be Python. Inference mode
skips it; other calls that need no gradient take the shortest route back into C++.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedops._ops.registry import Op
from fusedops._runtime import private
from fusedops._runtime.frames import runs_uncompiled
from fusedops._runtime.jit import warn_of_reference
from fusedops._runtime.paths import enter_reference

from .affine_gradients import AffineFunction
from .product_gradients import ProductFunction, WeightFunction

_FUNCTIONS = {"affine": AffineFunction, "product": ProductFunction, "weight": WeightFunction}


def _refuse_derivatives(op: Op, *values: Any) -> None:
    """As eager does for every `out=`."""
    culprit = f"the write to {op.writes[0]}" if op.writes else "out="
    tensors = [value for value in values if isinstance(value, Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise RuntimeError(
            f"{op.name}: {culprit} does not support gradients, but an argument requires one"
        )
    if private.has_tangent(*tensors):
        raise NotImplementedError(
            f"{op.name}: {culprit} does not support forward mode, but an argument has a tangent"
        )


def _by_reference(op: Op, args: tuple[Any, ...]) -> Tensor:
    result, named = op.checked(args, None)
    if op.reference:
        return op.reference(*named)
    return op.as_affine(args, result.dtype).reference(result.shape)


def _plain_kernels(op: Op) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The reference, which PyTorch differentiates on its own."""

    def default(keys: Any, *args: Any) -> Tensor:
        if op.gradient == "refused":
            _refuse_derivatives(op, *args)
        warn_of_reference(op.name, f"a private name of torch has moved ({private.MOVED})")
        enter_reference(op.name, args[0].device)
        return _by_reference(op, args)

    def into(keys: Any, *args: Any, **outs: Tensor) -> Tensor:
        _refuse_derivatives(op, *outs.values(), *args)
        return op.functionalized(*args, **outs)

    return default, into


def _kernels(op: Op) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The Autograd kernels of the default and the `.out` overload."""
    plain = op.overloads.default
    redispatch, backend_of = plain._handle.redispatch_boxed, private.PLAIN_BACKENDS
    grad_enabled, any_requires_grad = torch.is_grad_enabled, private.any_requires_grad

    @runs_uncompiled
    def default(keys: Any, *args: Any) -> Tensor:
        needs_graph = forward_ad._current_level >= 0 or (
            grad_enabled() and any_requires_grad(*args)
        )
        if not needs_graph and (backend := backend_of.get(keys.raw_repr())):
            return redispatch(backend, *args)
        if needs_graph and op.gradient == "composite":
            return _by_reference(op, args)
        if needs_graph and op.gradient == "refused":
            _refuse_derivatives(op, *args)
        result = private.call_below_autograd(plain, keys, *args)
        if not needs_graph or op.gradient == "refused":
            return result
        return private.apply_at_this_level(_FUNCTIONS[str(op.gradient)], op, [result], *args)

    @runs_uncompiled
    def into(keys: Any, *args: Any, **outs: Tensor) -> Tensor:
        if forward_ad._current_level >= 0 or (grad_enabled() and any_requires_grad(*args, **outs)):
            _refuse_derivatives(op, *outs.values(), *args)
        return private.call_below_autograd(op.overloads.out, keys, *args, **outs)

    return default, into


def register(op: Op, library: torch.library.Library) -> None:
    names = (op.name, f"{op.name}.out")
    if op.gradient:
        default, into = (_plain_kernels if private.MOVED else _kernels)(op)
        library.impl(names[0], default, "Autograd", with_keyset=True)
        if not op.writes:
            library.impl(names[1], into, "Autograd", with_keyset=True)
        return
    # The result requires no gradient, and the call pays nothing for autograd.
    library.impl(names[0], torch.library.fallthrough_kernel, "Autograd")
    if private.MOVED:
        library.impl(names[1], op.functionalized, "Autograd")
    else:
        library.impl(names[1], torch.library.fallthrough_kernel, "Autograd")
        # C++ tells autograd of the write, but does not see the tensors of `torch.func`.
        library.impl(names[1], op.functionalized, private.TRANSFORMS_KEY)
