"""Products and lookups with a PackedTensor, by the fused ops."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusedops._formats.products import by_expert
from fusedops._runtime import private

from .hosting import for_prompt
from .tensor import PackedTensor

_linear = torch.ops.fusedops.linear.default
_linear_experts = torch.ops.fusedops.linear_experts.default
_embedding = torch.ops.fusedops.embedding.default
_is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled
_is_in_inference = torch.is_inference_mode_enabled


def ready(weight: Any, is_transposed: bool = False) -> PackedTensor | None:
    """As `whole`, but a weight that was written to, or is being trained, becomes a plain tensor."""
    if type(weight) is not PackedTensor:
        return None
    packing = weight.packing
    if packing.dense is not None or (weight.requires_grad and _is_grad_enabled()):
        unwrap = PackedTensor.unwrap
        (torch.compiler.disable(unwrap) if _is_compiling() else unwrap)(weight)
        return None
    is_ready = weight.is_whole and packing.layout.is_transposed == is_transposed
    return weight if is_ready else whole(weight, is_transposed)


def whole(view: Any, is_transposed: bool = False) -> PackedTensor | None:
    """The weight as a tensor that is no view, if its packing has that orientation."""
    packing = view.as_packing() if isinstance(view, PackedTensor) else None
    if packing is None or packing.layout.is_transposed != is_transposed:
        return None
    return PackedTensor.on(packing.mapped(Tensor.contiguous))


def in_dtype_of(x: Tensor, operand: Any) -> Any:
    if operand is None or operand.dtype == x.dtype:
        return operand
    may_autocast = x.dtype != torch.float64 and not x.is_meta
    is_cast_anyway = may_autocast and torch.is_autocast_enabled(x.device.type)
    return operand if is_cast_anyway else operand.to(x.dtype)


def _call(op: Any, x: Tensor, weight: PackedTensor, part: int, *rest: Any) -> Tensor:
    """With nothing to differentiate, it passes by the op's Autograd kernel, which is Python."""
    if _is_compiling():
        keys, format, options, _ = weight.packing.layout.parts[part]
        return op(x, *[key and getattr(weight, key) for key in keys], format, options, *rest)
    stored, is_constant = weight.packing.arguments[part], op is _embedding or not _is_grad_enabled()
    if is_constant and not _is_in_inference() and private.is_plain_eager():
        with private.below_autograd():
            return op._op(x, *stored, *rest)
    return op._op(x, *stored, *rest)


def _side_by_side(
    op: Any, x: Tensor, weight: PackedTensor, bias: Any, *ids: Tensor, last: tuple[bool, ...] = ()
) -> Tensor:
    sizes = [part.shape[-2] for part in weight.packing.layout.parts]
    biases = [None] * len(sizes) if bias is None else bias.split(sizes, -1)
    outputs = [_call(op, x, weight, at, *ids, each, *last) for at, each in enumerate(biases)]
    return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]


def _by_dense(x: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor:
    def product(x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight.packing.values(x.dtype), bias)

    is_recorded = torch.compiler.is_exporting() or torch.jit.is_tracing()
    may_checkpoint = not (is_recorded or torch._C._are_functorch_transforms_active())
    if x.requires_grad and torch.is_grad_enabled() and may_checkpoint:
        return checkpoint(product, x, bias, use_reentrant=False)  # saves no dense weight
    return product(x, bias)


def linear(x: Tensor, weight: PackedTensor, bias: Tensor | None, in_fp8: bool = False) -> Tensor:
    last = (False, True) if in_fp8 else ()  # the op's arguments after the bias
    if x.dtype == torch.float64 or x.layout is not torch.strided or x.is_nested:
        return _by_dense(x, weight, bias)
    if weight.packing.is_single:
        return _call(_linear, x, weight, 0, bias, *last)
    held = weight.packing.tensors
    if "input_order" in held:  # packed columns cannot change places, so the input's do
        x = x.index_select(-1, weight.input_order)  # type: ignore[attr-defined]
    if "row_order" not in held:
        return _side_by_side(_linear, x, weight, bias, last=last)
    y = _side_by_side(_linear, x, weight, None, last=last).index_select(-1, weight.row_order)  # type: ignore[attr-defined]
    return y if bias is None else y + bias.to(y.dtype)


def embedding(ids: Tensor, weight: PackedTensor) -> Tensor:
    if weight.packing.is_single:
        return _call(_embedding, ids, weight, 0, weight.packing.layout.dtype)
    return F.embedding(ids, weight.packing.values())


def experts(x: Tensor, stack: Any, is_transposed: bool, ids: Tensor, bias: Any) -> Tensor:
    """With any stack: packed, packed beside an adapter's low-rank term, or dense."""
    is_packed = type(stack) is PackedTensor and stack.is_whole and stack.packing.dense is None
    low_rank, bias = stack.packing.low_rank if is_packed else None, in_dtype_of(x, bias)
    weight = stack if low_rank else ready(stack, is_transposed)
    if weight is None or x.dtype == torch.float64:
        matrices = stack if weight is None else weight.packing.values(x.dtype)
        return by_expert(x, matrices if is_transposed else matrices.mT, ids, bias)
    # Backward would keep the copy.
    may_send_ahead = not (_is_compiling() or (x.requires_grad and _is_grad_enabled()))
    if may_send_ahead and (sent := for_prompt(weight.packing, ids.numel())):
        weight = PackedTensor.on(sent)
    if weight.packing.is_single:
        y = _call(_linear_experts, x, weight, 0, ids, bias)
    else:
        y = _side_by_side(_linear_experts, x, weight, bias, ids)
    if low_rank is None:
        return y
    left, right, alpha = low_rank
    first, second = (left, right) if is_transposed else (right.mT, left.mT)
    return y + by_expert(by_expert(x, first, ids) * alpha, second, ids).to(y.dtype)
