"""What DTensor, FSDP2 and DDP ask of a PackedTensor, so that ranks hold and send packed bytes."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor

from fusedops._core.checks import BadArgument
from fusedops._formats.spans import options_for

from .packing import Layout, Packing
from .reading import packing_of
from .tensor import GENERAL_RULES, PackedTensor, rule
from .writing import bytes_of, writing

_aten = torch.ops.aten


def is_distributed(tensor: Any) -> bool:
    """Whether it is a DTensor, without importing that class, which takes a second."""
    api = sys.modules.get("torch.distributed.tensor")
    return api is not None and isinstance(tensor, api.DTensor)


def local_packing(tensor: Any) -> Packing | None:
    if not is_distributed(tensor):
        return packing_of(tensor)
    packing = packing_of(tensor._local_tensor)
    for placement in tensor.placements:
        packing = (
            packing.separable(placement.dim) if packing and hasattr(placement, "dim") else packing
        )
    return packing


def _zeros(packing: Packing, dim: int, length: int) -> Packing | None:
    """Zero scales make zeros of any codes, but along the columns a scale may be shared."""
    try:
        whole = packing.separable(dim)
        spans = whole.spans(dim, length, max(length, packing.layout.shape[dim]))
    except BadArgument:
        return None
    is_joined = len(whole.arguments) > 1 and whole.layout.stored_dim(dim) == 1
    if is_joined or (whole.layout.stored_dim(dim) == len(whole.layout.shape) - 1):
        return None
    tensors = {key: tensor.clone() for key, tensor in whole.tensors.items() if key not in spans}
    for key, (along, size) in spans.items():
        shape, like = [*whole.tensors[key].shape], whole.tensors[key]
        fill = like.new_ones if key.startswith("global_scale") else like.new_zeros  # a divisor
        tensors[key] = fill([*shape[:along], size, *shape[along + 1 :]])
    return whole.resized(dim, length, tensors)


@rule(_aten.new_zeros.default)
def _new_shard(tensor: PackedTensor, shape: list[int], dtype: Any = None, **options: Any) -> Any:
    """FSDP copies a rank's rows into zeros."""
    packing, is_here = tensor.as_packing(), options.get("device") in (None, tensor.device)
    if not (packing and is_here and dtype in (None, tensor.dtype) and tensor.dim() == len(shape)):
        return None
    zeros = _zeros(packing, 0, shape[0]) if shape[1:] == [*tensor.shape[1:]] else None
    return zeros and PackedTensor.on(zeros)


@rule(_aten.constant_pad_nd.default)
def _padded(tensor: PackedTensor, pads: list[int], value: Any = 0) -> Any:
    """DTensor pads the last rank's shard."""
    packing, padded = tensor.as_packing(), [at for at, count in enumerate(pads) if count]
    if (
        not packing
        or value
        or len(padded) > 1
        or min(pads) < 0
        or any(at % 2 == 0 for at in padded)
    ):
        return None
    if not padded:
        return tensor.clone()
    dim = tensor.dim() - 1 - padded[0] // 2
    if zeros := _zeros(packing, dim, tensor.shape[dim] + pads[padded[0]]):
        sources = packing.separable(dim).tensors
        for key, part in zeros.narrow(dim, 0, tensor.shape[dim]).tensors.items():
            part.copy_(sources[key])
    return zeros and PackedTensor.on(zeros)


@rule(_aten.cat.default)
def _joined(tensors: list[Tensor], dim: int = 0) -> Any:
    """transformers gives each rank some rows of a stack's gate, and the same of its up half."""
    packings: list[Any] = [*map(packing_of, tensors)]
    if not all(packings) or len(tensors) == 1:
        return tensors[0].clone() if len(tensors) == 1 else None
    first = packings[0].layout
    is_alike = all(each.layout[1:] == first[1:] for each in packings)
    if len(first.shape) != 3 or first.stored_dim(dim % 3) != 1 or not is_alike:
        return None
    weights = [weight for packing in packings for weight in packing.weights]
    return PackedTensor.on(packings[0].remade(weights)).clone()


def _wait(result: Any) -> Any:
    work = result[-1] if isinstance(result, tuple) else result
    if isinstance(work, torch.ScriptObject) and (work := torch.distributed.Work.unbox(work)):
        work.wait()
    return result


def _collective(op: Any, *args: Any, **kwargs: Any) -> Any:
    """These write to their first argument, although their schemas do not say so."""
    output = packing_of(args[0][0]) if op._schema.name == "c10d::scatter_" else None
    if output is None:
        return writing([args[0]], lambda *a, **k: _wait(op(*a, **k)), args, kwargs)
    shards: list[Any] = [packing_of(shard) for group in args[1] for shard in group]
    if not all(shards):
        raise ValueError("the ranks cannot share this packed weight in whole blocks")
    for key, tensor in output.tensors.items():  # as bytes, since gloo lacks some dtypes
        sent = [[bytes_of(shard.tensors[key]) for shard in shards]] if shards else []
        _, work = _wait(op([bytes_of(tensor)], sent, *args[2:], **kwargs))
    return args[0], work


GENERAL_RULES[lambda op: op.namespace == "c10d"] = _collective


def _before_gathering(shard: PackedTensor, mesh: Any) -> tuple[tuple[Tensor, ...], Any]:
    """The shard's packing is the one with FSDP's padding."""
    packing = shard.packing
    if packing.dense is not None:
        raise RuntimeError("a packed weight was written to after fully_shard: do that before")
    rows = packing.layout.shape[0]
    spans = packing.spans(0, rows, rows * mesh.size())
    turned = [packing.tensors[key].movedim(along, 0) for key, (along, _) in spans.items()]
    inputs = tuple(bytes_of(tensor).view(len(tensor), -1) for tensor in turned)
    return inputs, (packing, spans, rows * mesh.size())


def _after_gathering(
    shard: PackedTensor, outputs: Any, metadata: Any, dtype: torch.dtype, *, out: Any = None
) -> Any:
    (packing, spans, rows), joined = metadata, {}
    for (key, (along, _)), output in zip(spans.items(), outputs, strict=True):
        like = packing.tensors[key].movedim(along, 0)
        joined[key] = output.view(like.dtype).view(-1, *like.shape[1:]).movedim(0, along)
    if out is None:
        tensors = {key: tensor.contiguous() for key, tensor in joined.items()}
        whole = packing.resized(0, rows, tensors).with_dtype(dtype)
        copies = [tensor for key, tensor in tensors.items() if tensor is not joined[key]]
        return PackedTensor.on(whole), copies
    whole = out._local_tensor if is_distributed(out) else out
    if not isinstance(whole, PackedTensor) or whole.packing.dense is not None:
        raise RuntimeError("a packed weight became dense after fully_shard: make it so before")
    for key, tensor in joined.items():
        if whole.packing.tensors[key].data_ptr() != tensor.data_ptr():
            whole.packing.tensors[key].data.copy_(tensor)  # autograd has saved it
    return None


PackedTensor.fsdp_pre_all_gather = _before_gathering  # type: ignore[attr-defined]
PackedTensor.fsdp_post_all_gather = _after_gathering  # type: ignore[attr-defined]


def distributed_tensors(weight: Any, packing: Packing) -> dict[str, Tensor]:
    """A DTensor for each tensor of its shard, which torch knows how to gather and to save."""
    api, mesh, parts = (
        sys.modules["torch.distributed.tensor"],
        weight.device_mesh,
        packing.layout.parts,
    )
    shapes = {key: [*tensor.shape] for key, tensor in packing.tensors.items()}
    placements: dict[str, list[Any]] = {key: [] for key in shapes}
    for placement in weight.placements:
        dim, spans = getattr(placement, "dim", None), {}
        factor = getattr(placement, "split_factor", 1)
        if dim is not None:
            count = len(parts) if packing.layout.stored_dim(dim) == weight.dim() - 2 else 1
            length, factor = weight.shape[dim] // count, math.ceil(factor / count)
            spans = packing.spans(dim, length, length)
        for key, places in placements.items():
            if key not in spans:
                places.append(api.Replicate())
                continue
            along, shapes[key][spans[key][0]] = spans[key]
            strided = factor > 1 and type(placement)(along, split_factor=factor)
            places.append(strided or api.Shard(along))
    return {
        key: api.DTensor.from_local(
            tensor,
            mesh,
            placements[key],
            shape=torch.Size(shapes[key]),
            stride=torch.empty(shapes[key], device="meta").stride(),
        )
        for key, tensor in packing.tensors.items()
    }


def whole_layout(weight: Any, shard: Packing) -> Layout:
    """The layout of the whole parameter, of which `shard` may be only this rank's part."""
    layout, parts = shard.layout, []
    if not is_distributed(weight):
        return layout
    shape = [weight.shape[layout.stored_dim(dim)] for dim in range(weight.dim())]
    rows = sum(part.shape[-2] for part in layout.parts)
    for part in layout.parts:
        sizes = (*shape[:-2], shape[-2] * part.shape[-2] // rows if rows else shape[-2], shape[-1])
        options = tuple(options_for(part.format, part.options or (), sizes))
        parts.append(part._replace(options=options, shape=sizes))
    return layout._replace(parts=tuple(parts))


def gathered(tensor: Any) -> Tensor:
    """`full_tensor`, also for FP8, which gloo cannot send."""
    if not is_distributed(tensor):
        return tensor
    if tensor.itemsize > 1:
        return tensor.full_tensor()
    return placed_like(tensor, tensor.to_local().view(torch.uint8)).full_tensor().view(tensor.dtype)


def shard_like(weight: Any, whole: Packing) -> Packing:
    """This rank's part of `whole`, where `weight` is sharded. Nothing is sent."""
    if whole.layout.shape != [*weight.shape]:
        raise ValueError(f"it has shape {whole.layout.shape}, but needs {[*weight.shape]}")
    distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
    mesh, placements = weight.device_mesh, weight.placements
    shard = local_packing(distribute(PackedTensor.on(whole), mesh, placements, src_data_rank=None))
    if shard is None:
        raise ValueError("the ranks cannot share this packed weight in whole blocks")
    return shard


def placed_like(weight: Any, local: Tensor) -> Any:
    if not is_distributed(weight):
        return local
    whole = {"shape": weight.shape, "stride": weight.stride()}
    return type(weight).from_local(local, weight.device_mesh, weight.placements, **whole)
