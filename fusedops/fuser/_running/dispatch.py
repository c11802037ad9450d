"""Runs a program: directly on plain tensors, and as an op wherever PyTorch has to see the call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedops._runtime import private
from fusedops._runtime.frames import runs_uncompiled
from fusedops._runtime.native import callbacks
from fusedops._torch import inductor
from fusedops._torch.batching import run_per_sample

from .._caches import keep
from .._calls.program import Program, parse, to_graph
from .._graph.nodes import common_device
from .._scheduling.loops import output_strides, schedule
from .autotune import tuned
from .gradients import with_gradients
from .kernel import Kernel

_PLAIN = (Tensor, torch.nn.Parameter)
_kernels: dict[Any, Kernel] = {}


@runs_uncompiled
def layouts_of(tensors: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that a kernel depends on. None unless they are plain tensors that nothing watches."""
    if (
        private.MOVED
        or private.count_dispatch_modes()
        or private.are_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return None
    key: list[Any] = [torch.get_default_dtype()]
    for tensor in tensors:
        if type(tensor) not in _PLAIN or (tensor.requires_grad and torch.is_grad_enabled()):
            return None
        if tensor.is_neg():  # the dispatcher negates it into a copy, with other strides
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
        text,  # not the parsed program, in which True would equal 1
        torch.get_default_dtype(),
        *((tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors),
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
        torch.empty_strided(node.sizes, output_strides(node), dtype=node.dtype, device=device)
        for node in outputs
    ]


def _batched(
    info: Any, in_dims: tuple[Any, ...], text: str, tensors: list[Tensor], *numbers: Any
) -> Any:
    """One call per sample: the recorded axes are those of a sample."""
    results = run_per_sample(
        lambda sample: fused(text, sample, *numbers), info.batch_size, tensors, in_dims[1]
    )
    return results, [0] * len(results)


_ARGUMENTS = (
    "str program, Tensor[] tensors, SymInt[] sizes, SymInt[] integers, float[] reals, bool autotune"
)
# Exported programs store this op: its name and schema must not change.
callbacks.define(f"fused({_ARGUMENTS}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
fused = torch.ops._fusedops.fused.default
callbacks.impl("fused", _run, "CompositeExplicitAutograd")
callbacks.impl("fused", partial(with_gradients, fused), "Autograd", with_keyset=True)
torch.library.register_fake(fused, _fake, lib=callbacks)
torch.library.register_vmap(fused, _batched, lib=callbacks)

# For Inductor's `cpp_wrapper`, which takes a list of one result for a bare tensor, and crashes.
callbacks.define(f"fused_one({_ARGUMENTS}) -> Tensor")
callbacks.impl("fused_one", lambda *args: _run(*args)[0], "CompositeExplicitAutograd")
callbacks.impl("fused_one", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("_fusedops::fused_one", lambda *args: _fake(*args)[0], lib=callbacks)
