"""Ops that read a PackedTensor and leave it packed: views, copies and products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from fusedops._core.dtypes import WIDE_FLOATS

from . import products
from .packing import Packing
from .tensor import GENERAL_RULES, PackedTensor, rule

_aten = torch.ops.aten


def packing_of(tensor: Any) -> Packing | None:
    return tensor.as_packing() if isinstance(tensor, PackedTensor) else None


def _is_composite(op: Any) -> bool:
    """In inference mode, such an op reaches us before torch has taken it apart."""
    return op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def _view(op: Any, tensor: PackedTensor, *args: Any, **kwargs: Any) -> Any:
    if op is _aten.split.Tensor and tensor.requires_grad:  # a shard cannot become dense later
        tensor.memory()
    layout = tensor.packing.layout
    with _disable_current_modes():
        blank = tensor.view_in(torch.empty(layout.shape, dtype=layout.dtype, device="meta"))
        views = op(blank, *args, **kwargs)
    return tree_map_only(Tensor, tensor.viewed_as, views)


GENERAL_RULES[_is_composite] = lambda op, *args, **kwargs: op.decompose(*args, **kwargs)
GENERAL_RULES[lambda op: op.is_view] = _view
rule(_aten.detach.default, _aten.alias.default)(lambda tensor: tensor.viewed_as(tensor))


@rule(_aten._to_copy.default, _aten.clone.default)
def _copy(tensor: PackedTensor, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """A cast changes only the dtype that it decodes to."""
    packing, dtype = tensor.as_packing(), dtype or tensor.dtype
    if packing is None or not dtype.is_floating_point:
        return None
    moving = {"non_blocking": options.get("non_blocking", False), "copy": True}

    def copied(part: Tensor) -> Tensor:
        return part.to(device or part.device, memory_format=torch.contiguous_format, **moving)

    return PackedTensor.on(packing.mapped(copied, dtype=dtype))


@rule(_aten.empty_like.default)
def _empty_like(tensor: PackedTensor, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if (packing := tensor.as_packing()) is None or dtype not in (None, tensor.dtype):
        return None
    return PackedTensor.on(packing.mapped(lambda part: part.new_zeros(part.shape, device=device)))


@rule(_aten._pin_memory.default)
def _pinned(tensor: PackedTensor, device: Any = None) -> Any:
    packing = tensor.as_packing()
    return packing and PackedTensor.on(packing.mapped(lambda part: part.contiguous().pin_memory()))


@rule(_aten.is_pinned.default)
def _is_pinned(tensor: PackedTensor, device: Any = None) -> Any:
    packing = tensor.as_packing()
    return packing and all(part.is_pinned() for part in packing.tensors.values())


def _record_stream(op: Any, tensor: PackedTensor, stream: Any) -> None:
    packing = tensor.packing
    for part in packing.tensors.values() if packing.dense is None else [packing.dense]:
        op(part, stream)


GENERAL_RULES[lambda op: op is _aten.record_stream.default] = _record_stream


def _is_input(x: Tensor, weight: Tensor) -> bool:
    return not isinstance(x, PackedTensor) and x.dtype == weight.dtype in WIDE_FLOATS


def _turned(matrix: Any) -> PackedTensor | None:
    return products.whole(_view(_aten.mT.default, matrix)) if packing_of(matrix) else None


@rule(_aten.addmm.default)
def _addmm(bias: Any, x: Tensor, matrix: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    is_bias = bias is None or (bias.shape == matrix.shape[1:] and _is_input(bias, matrix))
    weight = _turned(matrix) if is_bias and beta == alpha == 1 and _is_input(x, matrix) else None
    return None if weight is None else products.linear(x, weight, bias)


rule(_aten.mm.default)(lambda x, matrix: _addmm(None, x, matrix))


@rule(_aten.embedding.default)
def _embedding(table: Tensor, ids: Tensor, *options: Any) -> Any:
    weight = products.whole(table)
    return None if weight is None else products.embedding(ids, weight)


@rule(_aten.bmm.default)
def _bmm(x: Tensor, stack: Tensor) -> Any:
    """Llama 4 gives every token to every expert, as zeros unless the router chose it.

    Rows of zeros get no expert here, so only the chosen experts are read.
    """
    weight = _turned(stack) if _is_input(x, stack) and len(x) == len(stack) else None
    if weight is None:
        return None
    ids = torch.where((x != 0).any(-1), torch.arange(len(x), device=x.device)[:, None], -1)
    y = products.experts(x.flatten(0, 1), weight, False, ids.view(-1, 1), None)
    return y.view(*x.shape[:2], stack.shape[2])


@rule(_aten.baddbmm.default)
def _adapted(stack: Any, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    """PEFT adds a LoRA to a stack of experts so. The term is kept beside the packed weight."""
    packing, shape = packing_of(stack), (len(left), left.shape[1], right.shape[2])
    is_plain = {type(left), type(right)} <= {Tensor, torch.nn.Parameter}
    if not (packing and is_plain and beta == 1 and stack.shape == shape) or stack.requires_grad:
        return None
    adapted = packing.mapped(Tensor.contiguous)
    adapted.low_rank = left, right, alpha
    return PackedTensor.on(adapted)
