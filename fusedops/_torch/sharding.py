"""DTensor support. Imported only once `torch.distributed.tensor` is.

The result is sharded like the first argument, and each rank runs the op on its own part. Where that
would cut a block, the first argument is gathered along that dimension of the mesh instead.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import Placement

from fusedops._core.affine import Follows
from fusedops._core.checks import Result
from fusedops._core.strides import result_strides
from fusedops._ops.registry import OPS, Op

from .install import library


def _sharded_axis(placement: Placement) -> int | None:
    """Also for FSDP's strided shards, which are not always a subclass of Shard."""
    return getattr(placement, "dim", None)


def _along(placement: Placement, dim: int) -> Placement:
    factor = getattr(placement, "split_factor", None)
    return Shard(dim) if factor is None else type(placement)(dim, split_factor=factor)  # type: ignore[call-arg]


def _keeps_blocks_whole(size: int, block: int, leader: DTensor, axis: int) -> bool:
    pieces = {size}
    for mesh_dim, placement in enumerate(leader.placements):
        if _sharded_axis(placement) != axis:
            continue
        ranks = leader.device_mesh.size(mesh_dim)
        if hasattr(placement, "split_factor"):
            return size % (block * leader.device_mesh.size()) == 0
        chunks = {piece: -(-piece // ranks) for piece in pieces if piece}
        if any(chunk % block and chunk < piece for piece, chunk in chunks.items()):
            return False
        pieces = {part for piece, chunk in chunks.items() for part in (chunk, piece % chunk)}
    return True


def _result_placements(leader: DTensor, leader_axes: dict[int, Follows]) -> list[Placement]:
    axis_of_dim = {follows.dim: axis for axis, follows in leader_axes.items()}
    return [
        _along(placement, axis_of_dim[dim])
        if (dim := _sharded_axis(placement)) in axis_of_dim
        else Replicate()
        for placement in leader.placements
    ]


def _local_part(tensor: Tensor, mesh: Any, placements: list[Placement]) -> Tensor:
    """A plain tensor counts as replicated."""
    if not isinstance(tensor, DTensor):
        if all(placement.is_replicate() for placement in placements):
            return tensor
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    if list(tensor.placements) != placements:
        tensor = tensor.redistribute(mesh, placements)
    return tensor._local_tensor


def _mesh_of(op: Op, args: tuple[Any, ...], outs: dict[str, Tensor]) -> Any:
    meshes = [value.device_mesh for value in args if isinstance(value, DTensor)]
    for name, out in outs.items():
        if not meshes or not isinstance(out, DTensor):
            raise RuntimeError(f"{op.name}: {name} must be a DTensor if, and only if, an input is")
    for name, value in (op.named(args) | outs).items():
        if isinstance(value, DTensor) and value.device_mesh != meshes[0]:
            raise RuntimeError(f"{op.name}: {name} is on another device mesh than the first input")
    return meshes[0]


def _distributed(local: Tensor, mesh: Any, placements: list[Placement], result: Result) -> DTensor:
    strides = tuple(result_strides(result.shape, result.leaders))
    shape = torch.Size(result.shape)
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=strides)


def _quantize_sharded(op: Op, args: Any, kwargs: Any) -> Any:
    """quantize_dynamic. The scales are sharded along the same dimensions as `x`."""
    result, (x, blocks, *rest) = op.checked(args, **{"out": None, **kwargs})
    mesh = _mesh_of(op, args, kwargs)

    def is_usable(axis: int | None) -> bool:
        return axis is not None and _keeps_blocks_whole(x.shape[axis], blocks[axis], x, axis)

    wanted = [Replicate() if _sharded_axis(place) is None else place for place in x.placements]
    usable = [place if is_usable(_sharded_axis(place)) else Replicate() for place in wanted]
    local = op.overloads.default(_local_part(x, mesh, usable), blocks, *rest)
    q, scales = (
        _distributed(part, mesh, usable, whole)
        for part, whole in zip(local, result.parts, strict=True)
    )
    if kwargs:
        return kwargs["out"].copy_(q), kwargs["out_scales"].copy_(scales)
    return q if usable == wanted else q.redistribute(mesh, wanted), scales


def _run_sharded(op: Op, args: Any, kwargs: Any) -> Tensor:
    out = kwargs.get("out")
    result, values = op.checked(args, out)
    shape, rank = result.shape, len(result.shape)
    positions = [position for position, value in enumerate(values) if isinstance(value, Tensor)]
    distributed = [position for position in positions if isinstance(values[position], DTensor)]
    mesh = _mesh_of(op, args, kwargs)
    leader = values[distributed[0]]

    # Unlike a parameter, x keeps its sharding along an axis of size 1.
    sizes = enumerate(zip(args[0].shape, shape[rank - args[0].dim() :], strict=True))
    axes = {
        0: {
            rank - args[0].dim() + dim: Follows(dim, 1)
            for dim, (size, full) in sizes
            if size == full
        }
    }
    for position in positions[1:]:
        axes[position] = op.as_affine(args, result.dtype).axes(position, rank)
    wanted = _result_placements(leader, axes[distributed[0]])
    cut = {
        axis
        for follows in axes.values()
        for axis, (_, block) in follows.items()
        if block > 1 and not _keeps_blocks_whole(shape[axis], block, leader, axis)
    }
    usable = [Replicate() if _sharded_axis(place) in cut else place for place in wanted]

    for position, follows in axes.items():
        placements = [
            _along(place, follows[axis].dim)
            if (axis := _sharded_axis(place)) in follows
            else Replicate()
            for place in usable
        ]
        values[position] = _local_part(values[position], mesh, placements)
    if values[0].numel() == 0 and leader.numel() > 0:  # more ranks than rows
        local = values[0].new_empty(_local_shape(values, axes, rank), dtype=result.dtype)
    else:
        local = op.overloads.default(*values)

    whole = _distributed(local, mesh, usable, result)
    if out is not None:
        return out.copy_(whole)
    return whole if usable == wanted else whole.redistribute(mesh, wanted)


def _local_shape(values: list[Any], axes: dict[int, dict[int, Follows]], rank: int) -> list[int]:
    shape = [1] * rank
    for position, follows in reversed(axes.items()):  # x comes last, and so overrides blocks
        for axis, (dim, _) in follows.items():
            shape[axis] = values[position].shape[dim]
    return shape


_RULES: dict[Any, Any] = {"elementwise": _run_sharded, "blocks": _quantize_sharded}


def _dispatch(op: Op, cls: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    op.refuse_tracked(kwargs)
    with torch.no_grad():
        return _RULES[op.sharding](op, args, kwargs)


for _op in OPS.values():
    if _op.sharding:
        _rule = partial(_dispatch, _op)
        for _overload in (_op.overloads.default, _op.overloads.out):
            torch.library.register_torch_dispatch(_overload, DTensor, _rule, lib=library)
