"""`torch.vmap`: a batch is one more axis of a single call, unless it is one of packed weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._core.affine import WHOLE_AXIS
from fusedops._ops.registry import Op, as_tuple, returned


def run_per_sample(
    call: Callable[[list[Any]], Sequence[Tensor]],
    size: int,
    values: Sequence[Any],
    dims: Sequence[Any],
) -> list[Tensor]:
    """Each of the call's results, stacked. An empty batch still needs their shapes."""

    def sample(value: Any, dim: Any, at: int) -> Any:
        if not isinstance(dim, int):
            return value
        value = value.movedim(dim, 0)
        return (value if size else torch.cat([value, value.new_zeros(1, *value.shape[1:])]))[at]

    pairs = list(zip(values, dims, strict=True))
    results = [call([sample(*pair, at) for pair in pairs]) for at in range(max(size, 1))]
    stacks = [torch.stack(parts) for parts in zip(*results, strict=True)]
    return stacks if size else [stack[:0] for stack in stacks]


def _per_sample(op: Op, info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
    for (_, name), dim in zip(op.parameters, in_dims, strict=False):
        if name in op.writes and dim is None:
            raise RuntimeError(
                f"{op.name}: it writes to {name}, which vmap must therefore map over"
            )
    single = op.overloads.default
    stacks = run_per_sample(
        lambda sample: as_tuple(single(*sample)), info.batch_size, args, in_dims
    )
    return returned(stacks), 0


def _batch_first(op: Op, in_dims: tuple[Any, ...], args: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    """The arguments, those of one sample without data, and that sample's checked result."""
    pairs = [
        (value, dim if isinstance(dim, int) else None)
        for value, dim in zip(args, in_dims, strict=True)
    ]
    moved = [value if dim is None else value.movedim(dim, 0) for value, dim in pairs]
    one_sample = tuple(
        value if dim is None else value.new_empty(()).expand(value.shape[1:])
        for value, (_, dim) in zip(moved, pairs, strict=True)
    )
    return moved, one_sample, op.checked(one_sample, None)[0]


def _as_blocks(op: Op, info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
    (x, blocks, *rest), _, _ = _batch_first(op, in_dims, args)
    return op.overloads.default(x, [1, *blocks], *rest), (0, 0)


def _as_axis(op: Op, info: Any, in_dims: tuple[Any, ...], *given: Any) -> tuple[Any, Any]:
    args, one_sample, result = _batch_first(op, in_dims, given)
    batched = [isinstance(dim, int) for dim in in_dims]
    has_parameter_axes = any(isinstance(value, Tensor) and value.dim() for value in args[1:])
    if not has_parameter_axes and not {"axis", "block_size"} & op.named(given).keys():
        return op.overloads.default(*args), 0

    call, rank = op.as_affine(one_sample, result.dtype), len(result.shape)

    def aligned(position: int) -> Tensor:
        batch = info.batch_size if batched[position] else 1
        shape = [batch, *call.aligned_shape(position, rank)]
        return args[position].reshape(shape).to(call.x.device)

    ops = torch.ops.fusedops
    if call.zero is None and call.blocks is None and call.limits is None:
        return ops.scale_mul_tensor(aligned(0), aligned(1), result.dtype), 0

    axes = call.axes(1, rank)
    blocks = [1, *(axes[axis].block if axis in axes else WHOLE_AXIS for axis in range(rank))]
    shape = [info.batch_size, *result.shape]
    counts = [-(-size // block) for size, block in zip(shape, blocks, strict=True)]
    zeros = None if call.zero is None else aligned(2).expand(counts)
    q, scales = aligned(0).expand(shape), aligned(1).expand(counts)
    if call.limits:
        return ops.quantize_per_block(q, scales, zeros, blocks, result.dtype, *call.limits), 0
    return ops.dequantize_per_block(q, scales, zeros, blocks, result.dtype), 0


def _as_tokens(op: Op, info: Any, in_dims: tuple[Any, ...], *given: Any) -> tuple[Any, Any]:
    names = [name for _, name in op.parameters]
    batched = {name for name, dim in zip(names, in_dims, strict=False) if isinstance(dim, int)}
    if not batched <= set(op.per_token):
        return _per_sample(op, info, in_dims, *given)
    args, _, _ = _batch_first(op, in_dims, given)
    for name in set(op.per_token) - batched:
        if (shared := args[names.index(name)]) is not None:
            args[names.index(name)] = shared.expand(info.batch_size, *shared.shape)
    return op.overloads.default(*args), 0


RULES = {"axis": _as_axis, "blocks": _as_blocks, "tokens": _as_tokens, "per_sample": _per_sample}
