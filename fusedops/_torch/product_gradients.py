"""Derivatives of a product for x and the bias. The weight is a constant, and is saved packed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fusedops._formats import products
from fusedops._ops.product import split
from fusedops._ops.registry import Op
from fusedops._runtime import private
from fusedops._runtime.native import library

_CPU_HAS_BFLOAT16 = library.fusedops_multiplies_bfloat16()


def _saved_arguments(ctx: Any) -> dict[str, Any]:
    saved = zip(ctx.plain.items(), ctx.saved_tensors, strict=True)
    return {name: plain if tensor is None else tensor for (name, plain), tensor in saved}


def _for_x(ctx: Any, named: dict[str, Any], grad: Tensor) -> Tensor:
    stored, dtype = split([*named.values()])[1], grad.dtype
    if grad.is_cpu and not (dtype == torch.bfloat16 and _CPU_HAS_BFLOAT16):
        grad = grad.float()  # torch's product is far slower in a dtype that the processor lacks
    if (ids := named.get("expert_ids")) is None:
        return (grad @ products.dense(stored, dtype).to(grad.dtype)).to(dtype)
    for_each_choice = products.by_expert(grad, products.Chosen(stored, dtype, False), ids).to(dtype)
    return for_each_choice.sum(-2) if len(ctx.x_shape) == ids.dim() else for_each_choice


def _for_bias(ctx: Any, named: dict[str, Any], grad: Tensor) -> Tensor:
    rows = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1])
    if (ids := named.get("expert_ids")) is None:
        return rows.sum(0)
    ids, experts = ids.flatten(), ctx.bias_shape[0]
    places = torch.where((ids >= 0) & (ids < experts), ids, experts)
    sums = rows.new_zeros(experts + 1, rows.shape[1], dtype=torch.float32)
    # Unlike index_add, this adds in a fixed order on a GPU.
    return sums.index_put((places,), rows.float(), accumulate=True)[:experts].to(grad.dtype)


def _refuse_weight(op: Op, wanted: Iterable[Any]) -> None:
    """`wanted` says for each argument whether it is being differentiated."""
    for (_, name), is_wanted in zip(op.parameters, wanted, strict=False):
        if is_wanted and name not in ("x", "bias"):
            raise RuntimeError(
                f"{op.name}: a packed weight has no gradient, but {name} requires one: detach it, "
                "or use dequantize_per_block"
            )


class WeightFunction(private.SingleLevelFunction):
    """For an op that only reads a weight. It raises when the gradient is asked for."""

    @staticmethod
    def forward(ctx: Any, op: Op, hidden_from_autograd: list[Tensor], *args: Any) -> Tensor:
        ctx.op = op
        ctx.set_materialize_grads(False)
        return hidden_from_autograd[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> None:
        _refuse_weight(ctx.op, ctx.needs_input_grad[2:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        _refuse_weight(ctx.op, [tangent is not None for tangent in tangents[2:]])


class ProductFunction(private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, op: Op, hidden_from_autograd: list[Tensor], *args: Any) -> Tensor:
        (result,) = hidden_from_autograd
        named = op.named(args)
        ctx.op, ctx.x_shape = op, named["x"].shape
        ctx.bias_shape = getattr(named["bias"], "shape", None)
        named |= {"x": None, "bias": None}  # no derivative reads them
        tensors = [value if isinstance(value, Tensor) else None for value in named.values()]
        ctx.plain = {
            name: None if isinstance(value, Tensor) else value for name, value in named.items()
        }
        ctx.save_for_forward(*tensors)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.like = {"dtype": result.dtype, "device": result.device}
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _refuse_weight(ctx.op, ctx.needs_input_grad[2:])
        (grad,), named = grads, _saved_arguments(ctx)
        rules = {"x": _for_x, "bias": _for_bias}
        return (
            None,
            None,
            *(
                rules[name](ctx, named, grad)
                if needed and name in rules and grad is not None
                else None
                for name, needed in zip(named, ctx.needs_input_grad[2:], strict=False)
            ),
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        _refuse_weight(ctx.op, [tangent is not None for tangent in tangents[2:]])
        named = _saved_arguments(ctx)
        given = dict(zip(named, tangents[2:], strict=False))
        x, bias = given["x"], given.get("bias")
        x = torch.zeros(ctx.x_shape, **ctx.like) if x is None else x.to(**ctx.like)
        bias = None if bias is None else bias.to(**ctx.like)
        return ctx.op.overloads.default(*(named | {"x": x, "bias": bias}).values())
