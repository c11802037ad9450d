"""linear, its kin, and embedding: what a model does with a packed weight."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._core.checks import BadArgument, Result, check_device, check_dtype, check_tensor
from fusedops._core.dtypes import FLOATS, IDS, RESULTS, name_of
from fusedops._core.symbolic import agree
from fusedops._formats import products, samples
from fusedops._formats.checking import Checked, Stored
from fusedops._formats.weight import PackedWeight
from fusedops._runtime.native import callbacks
from fusedops._triton_kernels.facts.codes import LINEAR_MEMBERS

from .fp8_product import asks_for_fp8
from .packed import WEIGHT
from .registry import Op, register

_ops = torch.ops.fusedops
_NO_MEMBER = (*Stored.of("", ()), None)


def group_arguments(x: Any, ids: Any, members: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    """Those of `linear_group`. A member is the arguments of a weight, and then its bias."""
    padded = [*members, _NO_MEMBER, _NO_MEMBER][:LINEAR_MEMBERS]
    return x, ids, *(argument for member in padded for argument in member)


def split(args: Any) -> tuple[Any, Stored, Any]:
    """An op's arguments: the first, the weight, and the rest."""
    end = 1 + len(Stored._fields)
    return args[0], Stored(*args[1:end]), args[end:]


def _checked_weight(stored: Stored, is_stack: bool) -> Checked:
    w = Checked(stored)
    if len(w.shape) != 2 + is_stack:
        needed = "[E, N, K]" if is_stack else "[N, K]"
        raise BadArgument(f"weight has shape {list(w.shape)}, but must be {needed}")
    return w


def _check_operand(name: str, tensor: Tensor, allowed: Any, w: Checked) -> None:
    check_tensor(name, tensor, allowed)
    check_device(name, tensor, w.row.parts[0].name, w.tensors[0])


def _checked_product(x: Tensor, stored: Stored, bias: Tensor | None, is_stack: bool) -> Checked:
    w = _checked_weight(stored, is_stack)
    _check_operand("x", x, FLOATS, w)
    if not agree(x.shape[-1:], [w.K]):
        raise BadArgument(f"x has shape {list(x.shape)}, but the weight needs [..., {w.K}]")
    if bias is not None:
        _check_operand("bias", bias, FLOATS, w)
        if bias.dtype != x.dtype:
            raise BadArgument(f"bias is {name_of(bias.dtype)}, but x is {name_of(x.dtype)}")
        if not agree(bias.shape, needed := [*w.stack, w.N]):
            raise BadArgument(f"bias has shape {list(bias.shape)}, but the weight needs {needed}")
    return w


def _check_linear(*args: Any) -> Result:
    x, stored, (bias, batch_invariant, in_fp8) = split(args)
    w = _checked_product(x, stored, bias, is_stack=False)
    if batch_invariant and in_fp8:
        raise BadArgument("FP8 activations are not batch invariant")
    return Result([*x.shape[:-1], w.N], x.dtype, ())


def _check_experts(*args: Any) -> Result:
    x, stored, (ids, bias) = split(args)
    w = _checked_product(x, stored, bias, is_stack=True)
    _check_ids(ids, x, w)
    return Result([*ids.shape, w.N], x.dtype, ())


def _check_ids(ids: Tensor, x: Tensor, w: Checked) -> None:
    _check_operand("expert_ids", ids, IDS, w)
    if not agree(x.shape[:-1], ids.shape[:-1] if ids.dim() == x.dim() else ids.shape):
        raise BadArgument(
            f"expert_ids has shape {list(ids.shape)}, but x (shape {list(x.shape)}) needs "
            f"{list(x.shape[:-1])}, or that and one more dimension"
        )


def _members_of(arguments: Sequence[Any]) -> list[tuple[Stored, Tensor | None]]:
    """The two or three weights of a group, each with its bias."""
    size = len(_NO_MEMBER)
    members = [arguments[first : first + size] for first in range(0, len(arguments), size)]
    count = 2 if members[2][0] is None else 3
    return [(Stored(*slots), bias) for *slots, bias in members[:count]]


def _check_group(x: Tensor, ids: Tensor | None, *arguments: Any) -> Result:
    check_tensor("x", x, FLOATS)
    weights: list[Checked] = []
    for stored, bias in _members_of(arguments):
        try:
            weights.append(_checked_product(x, stored, bias, is_stack=ids is not None))
        except BadArgument as error:
            raise BadArgument(f"weight {len(weights) + 1}: {error}") from None
    if ids is not None:
        _check_ids(ids, x, weights[0])
    leading = x.shape[:-1] if ids is None else ids.shape
    rows = [*(w.N for w in weights), 0][:LINEAR_MEMBERS]
    first, *others = (Result([*leading, count], x.dtype, ()) for count in rows)
    return first._replace(others=tuple(others))


def _check_embedding(*args: Any) -> Result:
    ids, stored, (dtype,) = split(args)
    w = _checked_weight(stored, is_stack=False)
    _check_operand("ids", ids, IDS, w)
    check_dtype("out_dtype", dtype or torch.float32, RESULTS)
    return Result([*ids.shape, w.K], dtype or torch.float32, ())


def _linear(*args: Any) -> Tensor:
    x, stored, (bias, batch_invariant, _) = split(args)
    with torch.autocast(x.device.type, enabled=False):
        return products.linear(x, stored, bias, batch_invariant)


def _experts(*args: Any) -> Tensor:
    x, stored, (ids, bias) = split(args)
    with torch.autocast(x.device.type, enabled=False):
        matrices = products.Chosen(stored, x.dtype, is_transposed=True)
        return products.by_expert(x, matrices, ids, bias, torch.float32).to(x.dtype)


def _group(x: Tensor, ids: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    results = [
        _ops.linear(x, *stored, bias) if ids is None else _ops.linear_experts(x, *stored, ids, bias)
        for stored, bias in _members_of(arguments)
    ]
    return (*results, x.new_empty(*results[0].shape[:-1], 0))[:LINEAR_MEMBERS]


def _embedding(*args: Any) -> Tensor:
    ids, stored, (dtype,) = split(args)
    return products.embedding(ids, stored, dtype)


def _sample_linear(shape: tuple[int, int], device: str) -> tuple[Any, ...]:
    weight = samples.WEIGHTS["Q4_K"](shape, device)
    x = torch.randn(3, weight.shape[1], dtype=torch.bfloat16, device=device)
    return x, *weight._arguments, None, False


def _sample_experts(shape: tuple[int, int], device: str) -> tuple[Any, ...]:
    x, data, *rest, _, _ = _sample_linear(shape, device)
    ids = torch.tensor([[0, 1], [1, 0], [1, 1]], device=device)
    return x, torch.stack([data, data.flip(0)]), *rest, ids, None


def _sample_group(shape: tuple[int, int], device: str) -> tuple[Any, ...]:
    x, *member, _ = _sample_linear(shape, device)
    return group_arguments(x, None, [member, member])


def _sample_embedding(shape: tuple[int, int], device: str) -> tuple[Any, ...]:
    weight = samples.WEIGHTS["Q4_K"](shape, device)
    return torch.randperm(shape[0], device=device), *weight._arguments, torch.bfloat16


_PRODUCT_TRAITS: dict[str, Any] = {"batching": "tokens", "autocasts": True}

register(
    Op(
        "linear",
        f"Tensor x, {WEIGHT}, Tensor? bias=None, bool batch_invariant=False, bool in_fp8=False",
        _check_linear,
        _sample_linear,
        reference=_linear,
        gradient="product",
        per_token=("x",),
        **_PRODUCT_TRAITS,
    )
)
register(
    Op(
        "linear_experts",
        f"Tensor x, {WEIGHT}, Tensor expert_ids, Tensor? bias=None",
        _check_experts,
        _sample_experts,
        reference=_experts,
        gradient="product",
        per_token=("x", "expert_ids"),
        **_PRODUCT_TRAITS,
    )
)
_MEMBER = f"{WEIGHT}, Tensor? bias".replace("Tensor codes", "Tensor? codes").split(", ")
_GROUP = "Tensor x, Tensor? expert_ids, " + ", ".join(
    f"{argument}_{at + 1}" for at in range(LINEAR_MEMBERS) for argument in _MEMBER
)
# For a replayed step: see csrc/ops/product.cpp.
callbacks.define(
    f"linear_step({_GROUP}, Tensor? residual=None, Tensor? up=None, float linear=0, float cubic=0, "
    "Tensor? weight=None, float epsilon=0, float added=0, bool rounds_first=False)"
    " -> (Tensor, Tensor, Tensor)"
)
callbacks.define(
    "choose_experts(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) arrivals, int chosen, "
    "bool takes_softmax) -> (Tensor, Tensor)"
)
register(
    Op(
        "linear_group",
        _GROUP,
        _check_group,
        _sample_group,
        reference=_group,
        outs=("out", "out_2", "out_3"),
        per_token=("x", "expert_ids"),
        gradient="composite",
        **_PRODUCT_TRAITS,
    )
)
register(
    Op(
        "embedding",
        f"Tensor ids, {WEIGHT}, ScalarType? out_dtype=None",
        _check_embedding,
        _sample_embedding,
        reference=_embedding,
        gradient="weight",
        batching="tokens",
        per_token=("ids",),
    )
)


def _arguments_of(caller: str, weight: PackedWeight) -> tuple[Any, ...]:
    if not isinstance(weight, PackedWeight):
        raise TypeError(
            f"{caller}: weight is a {type(weight).__name__}, but must be a PackedWeight"
        )
    return weight._arguments


def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    activations: torch.dtype | None = None,
) -> Tensor:
    """`F.linear` on a packed weight `[N, K]`, summed in float32.

    Args:
        x: `[..., K]`, in float16, bfloat16 or float32, which is also the result's dtype.
        bias: `[N]`, in the dtype of `x`.
        batch_invariant: makes a row's bits independent of the other rows and of their number.
        activations: `torch.float8_e4m3fn` lets a GPU round many tokens, and the weight, to that.
    """
    stored, in_fp8 = _arguments_of("linear", weight), asks_for_fp8("linear", activations)
    if out is None:
        return _ops.linear.default(x, *stored, bias, batch_invariant, in_fp8)
    return _ops.linear.out(x, *stored, bias, batch_invariant, in_fp8, out=out)


def linear_experts(
    x: Tensor,
    weight: PackedWeight,
    expert_ids: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`linear` with the matrix that each id chooses from `[E, N, K]`. Gives `[T, S, N]`.

    Args:
        x: `[T, K]`, or `[T, S, K]` with a row for each choice. `T` may be several dimensions.
        expert_ids: `[T, S]`, int32 or int64. An id outside the stack gives a row of zeros.
        bias: `[E, N]`, in the dtype of `x`.
    """
    stored = _arguments_of("linear_experts", weight)
    if out is None:
        return _ops.linear_experts.default(x, *stored, expert_ids, bias)
    return _ops.linear_experts.out(x, *stored, expert_ids, bias, out=out)


def linear_group(
    x: Tensor,
    weights: Sequence[PackedWeight],
    biases: Sequence[Tensor | None] | None = None,
    *,
    expert_ids: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`linear` of one `x` with each of two or three weights, such as those of q, k and v.

    On a GPU, few tokens take one launch for all the weights that have the same format.

    Args:
        biases: one for each weight, or None in its place.
        expert_ids: makes it `linear_experts`, with stacks for weights.
    """
    biases = [None] * len(weights) if biases is None else biases
    if not 2 <= len(weights) <= LINEAR_MEMBERS or len(biases) != len(weights):
        raise ValueError(
            f"linear_group: it got {len(weights)} weights and {len(biases)} biases, but needs two "
            "or three weights, and as many biases"
        )
    members = [
        (*_arguments_of("linear_group", weight), bias)
        for weight, bias in zip(weights, biases, strict=True)
    ]
    return _ops.linear_group.default(*group_arguments(x, expert_ids, members))[: len(weights)]


def embedding(
    ids: Tensor,
    weight: PackedWeight,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`weight.dequantize(out_dtype)[ids]`, decoding only those rows.

    An id outside the weight raises on the CPU. On a GPU, where a check would stall, it gives NaN.
    """
    stored = _arguments_of("embedding", weight)
    if out is None:
        return _ops.embedding.default(ids, *stored, out_dtype)
    return _ops.embedding.out(ids, *stored, out_dtype, out=out)
