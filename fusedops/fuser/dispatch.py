"""Runs a program: directly on plain tensors, and as an op wherever PyTorch has to see the call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from .. import inductor
from ..runtime.frames import runs_uncompiled
from ..runtime.native import callbacks
from .autotune import tuned
from .graph import common_device
from .kernel import Kernel
from .program import Program, parse, run_eagerly, to_graph
from .scheduling import output_strides, schedule

_C: Any = torch._C
_PLAIN = (Tensor, torch.nn.Parameter)
_MOST_KEPT = 1024
_kernels: dict[Any, Kernel] = {}


def keep(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    """A program that sees ever new sizes must not grow without bound."""
    if len(cache) >= _MOST_KEPT:
        cache.clear()
    cache[key] = value
    return value


@runs_uncompiled
def layouts_of(tensors: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that a kernel depends on. None unless they are plain tensors that nothing watches."""
    if (
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return None
    key: list[Any] = [torch.get_default_dtype()]
    for tensor in tensors:
        if type(tensor) not in _PLAIN or (tensor.requires_grad and torch.is_grad_enabled()):
            return None
        try:
            key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        except RuntimeError:  # not dense
            return None
    return tuple(key)


def kernel_for(
    program: Program,
    layouts: Any,
    sizes: Sequence[int],
    arguments: tuple[Any, Any, Any],
    autotune: bool,
) -> Kernel:
    tensors, integers, reals = arguments
    key = (program, layouts, tuple(sizes), len(integers), len(reals), autotune)
    if kernel := _kernels.get(key):
        return kernel
    kernel = Kernel(schedule(to_graph(program, tensors, sizes, len(integers), len(reals))))
    return keep(_kernels, key, tuned(kernel, arguments) if autotune else kernel)


@runs_uncompiled
def _run(
    text: str,
    tensors: list[Tensor],
    sizes: list[int],
    integers: list[int],
    reals: list[float],
    autotune: bool,
) -> list[Tensor]:
    layouts = (
        torch.get_default_dtype(),
        *((own.shape, own.stride(), own.dtype, own.device) for own in tensors),
    )
    arguments = (tensors, integers, reals)
    return kernel_for(parse(text), layouts, sizes, arguments, autotune)._run(*arguments)


def _fake(
    text: str,
    tensors: list[Tensor],
    sizes: list[int],
    integers: list[int],
    reals: list[float],
    autotune: bool,
) -> list[Tensor]:
    inductor.prepare()
    outputs = to_graph(parse(text), tensors, sizes, len(integers), len(reals)).outputs
    device = common_device(outputs)
    return [
        torch.empty_strided(own.sizes, output_strides(own), dtype=own.dtype, device=device)
        for own in outputs
    ]


class _Fused(_SingleLevelFunction):
    """Backward repeats the user's calls in eager and differentiates those. It saves only inputs."""

    @staticmethod
    def forward(
        ctx: Any, below: Any, text: str, numbers: Any, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        with torch.enable_grad():  # transforms further down still need to see this call
            results = below(list(tensors))
        ctx.save_for_backward(*tensors)
        ctx.text, ctx.numbers = text, numbers
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @runs_uncompiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed, twice = ctx.needs_input_grad[3:], torch.is_grad_enabled()
        with torch.enable_grad():
            # A view each, so that a tensor that was passed twice is not counted twice.
            tensors = [
                (own.view_as(own) if twice else own.detach().requires_grad_()) if wanted else own
                for own, wanted in zip(ctx.saved_tensors, needed, strict=True)
            ]
            results = run_eagerly(parse(ctx.text), tensors, *ctx.numbers)
        pairs = [
            (own, grad)
            for own, grad in zip(results, grads, strict=True)
            if grad is not None and own.requires_grad
        ]
        if not pairs:
            return (None,) * (3 + len(needed))
        leaves = [own for own, wanted in zip(tensors, needed, strict=True) if wanted]
        outputs, weights = zip(*pairs, strict=True)
        found = iter(
            torch.autograd.grad(outputs, leaves, weights, create_graph=twice, allow_unused=True)
        )
        return None, None, None, *(next(found) if wanted else None for wanted in needed)


@runs_uncompiled
def _with_gradient(keys: Any, text: str, tensors: list[Tensor], *numbers: Any) -> list[Tensor]:
    def below(values: list[Tensor]) -> list[Tensor]:
        with _C._AutoDispatchBelowAutograd():
            return fused.redispatch(keys & _C._after_autograd_keyset, text, values, *numbers)

    if forward_ad._current_level < 0 and not (
        torch.is_grad_enabled() and _C._any_requires_grad(*tensors)
    ):
        return below(tensors)
    with enable_single_level_autograd_function():
        return list(_Fused.apply(below, text, numbers[:3], *tensors))  # type: ignore[attr-defined]


def _batched(
    info: Any, in_dims: tuple[Any, ...], text: str, tensors: list[Tensor], *numbers: Any
) -> Any:
    """One call per sample: the recorded axes are those of a sample."""
    pairs = list(zip(tensors, in_dims[1], strict=True))
    samples = [
        fused(text, [own if dim is None else own.select(dim, at) for own, dim in pairs], *numbers)
        for at in range(info.batch_size)
    ]
    results = [torch.stack(parts) for parts in zip(*samples, strict=True)]
    return results, [0] * len(results)


# Exported programs store this op: its name and schema must not change.
callbacks.define(
    "fused(str program, Tensor[] tensors, SymInt[] sizes, SymInt[] integers, float[] reals, "
    "bool autotune) -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)
fused = torch.ops._fusedops.fused.default
callbacks.impl("fused", _run, "CompositeExplicitAutograd")
callbacks.impl("fused", _with_gradient, "Autograd", with_keyset=True)
torch.library.register_fake(fused, _fake, lib=callbacks)
torch.library.register_vmap(fused, _batched, lib=callbacks)
