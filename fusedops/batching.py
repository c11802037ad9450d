"""`torch.vmap`: a batch is one more axis of a single call, except for packed formats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .affine import WHOLE_AXIS

if TYPE_CHECKING:
    from .registry import Op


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


def run_batched(op: Op, info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
    if op.unpack:
        single = op.overloads.default
        return run_per_sample(lambda own: [single(*own)], info.batch_size, args, in_dims)[0], 0
    batched = [isinstance(dim, int) for dim in in_dims]
    args = tuple(
        value.movedim(dim, 0) if has_batch else value
        for value, dim, has_batch in zip(args, in_dims, batched, strict=True)
    )
    one_sample = tuple(
        value.new_empty(()).expand(value.shape[1:]) if has_batch else value
        for value, has_batch in zip(args, batched, strict=True)
    )
    result, _ = op.checked(one_sample, None)
    if result.scales:
        return op.overloads.default(args[0], [1, *args[1]], *args[2:]), (0, 0)
    has_parameter_axes = any(isinstance(value, Tensor) and value.dim() for value in args[1:])
    if not has_parameter_axes and not op.name.endswith(("channel", "block")):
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
