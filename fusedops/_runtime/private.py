"""The private names of torch behind our gradients and our short call paths.

If a release has moved one, `MOVED` says which, and callers keep to public functions: outside
inference mode, what is differentiable then runs as plain PyTorch.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

MOVED: Exception | None = None
# Like a built-in op's formula it serves one level of `torch.func`, so a kernel may apply it.
SingleLevelFunction: Any = torch.autograd.Function

try:
    from torch._functorch.utils import enable_single_level_autograd_function

    _C: Any = torch._C
    SingleLevelFunction = torch.autograd.function._SingleLevelFunction
    any_requires_grad = _C._any_requires_grad
    count_dispatch_modes = _C._len_torch_dispatch_stack
    are_transforms_active = _C._are_functorch_transforms_active
    _is_forward_grad_enabled = _C._is_fwd_grad_enabled
    _AFTER_AUTOGRAD, below_autograd = _C._after_autograd_keyset, _C._AutoDispatchBelowAutograd
    # By the dispatch keys of a call whose next stop is our C++: the keys that lead there.
    PLAIN_BACKENDS = {
        (_C.DispatchKeySet(backend) | _C.DispatchKeySet(autograd)).raw_repr(): _C.DispatchKeySet(
            backend
        )
        for backend, autograd in [
            (_C.DispatchKey.CPU, _C.DispatchKey.AutogradCPU),
            (_C.DispatchKey.CUDA, _C.DispatchKey.AutogradCUDA),
        ]
    }
    TRANSFORMS_KEY = _C.DispatchKey.FuncTorchDynamicLayerFrontMode.name  # of `torch.func`
    _ = forward_ad._current_level, torch.ops.aten.neg.default._handle.redispatch_boxed
except (ImportError, AttributeError) as error:
    MOVED = error


def has_tangent(*values: Any) -> bool:
    """Whether forward mode is differentiating one of the values."""
    if MOVED is None and forward_ad._current_level < 0:
        return False
    tensors = (value for value in values if isinstance(value, Tensor))
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def is_plain_eager() -> bool:
    """Whether none of forward mode, `torch.func` and `jit.trace` is at work."""
    return not (
        MOVED or forward_ad._current_level >= 0 or are_transforms_active() or _C._is_tracing()
    )


def is_watched() -> bool:
    """Whether a transform, a tracer or a dispatch mode sees each op."""
    return not is_plain_eager() or count_dispatch_modes() > 0


def is_plain_no_grad() -> bool:
    """Unlike `no_grad`, inference mode and the inside of an autograd.Function stop tangents too."""
    return MOVED is None and _is_forward_grad_enabled()


def call_below_autograd(overload: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """The rest of a call that an Autograd kernel received with these dispatch keys."""
    with below_autograd():
        return overload._handle.redispatch_boxed(keys & _AFTER_AUTOGRAD, *args, **kwargs)


def apply_at_this_level(function: Any, *args: Any) -> Any:
    with enable_single_level_autograd_function():
        return function.apply(*args)
