"""Derivatives of a product for x and the bias. The weight is a constant, and is saved packed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusedops._formats import products
from fusedops._ops.product import split
from fusedops._ops.registry import Op
from fusedops._runtime import private


def _saved_arguments(ctx: Any) -> dict[str, Any]:
    saved = zip(ctx.plain.items(), ctx.saved_tensors, strict=True)
    return {name: plain if tensor is None else tensor for (name, plain), tensor in saved}


def _for_x(ctx: Any, named: dict[str, Any], grad: Tensor) -> Tensor:
    weight = products.dense(split([*named.values()])[1], grad.dtype)
    if (ids := named.get("expert_ids")) is None:
        return grad @ weight
    for_each_choice = products.by_expert(grad, weight, ids)
    return for_each_choice.sum(-2) if len(ctx.x_shape) == ids.dim() else for_each_choice


def _for_bias(ctx: Any, named: dict[str, Any], grad: Tensor) -> Tensor:
    rows = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1])
    if (ids := named.get("expert_ids")) is None:
        return rows.sum(0)
    # As a product, since adding by index has no fixed order on a GPU.
    chooses = ids.flatten() == torch.arange(ctx.bias_shape[0], device=ids.device)[:, None]
    return chooses.to(grad.dtype) @ torch.where(chooses.any(0)[:, None], rows, 0)


class ProductFunction(private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, op: Op, hidden_from_autograd: list[Tensor], *args: Any) -> Tensor:
        (result,) = hidden_from_autograd
        named = op.named(args)
        ctx.op, ctx.x_shape = op, named["x"].shape
        ctx.bias_shape = getattr(named["bias"], "shape", None)
        named |= {"x": None, "bias": None}  # no derivative reads them
        tensors = [own if isinstance(own, Tensor) else None for own in named.values()]
        ctx.plain = {name: None if isinstance(own, Tensor) else own for name, own in named.items()}
        ctx.save_for_forward(*tensors)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.like = {"dtype": result.dtype, "device": result.device}
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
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
        named = _saved_arguments(ctx)
        given = dict(zip(named, tangents[2:], strict=False))
        x, bias = given["x"], given.get("bias")
        x = torch.zeros(ctx.x_shape, **ctx.like) if x is None else x.to(**ctx.like)
        bias = None if bias is None else bias.to(**ctx.like)
        return ctx.op.overloads.default(*(named | {"x": x, "bias": bias}).values())
