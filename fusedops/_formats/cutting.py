"""A slice of a packed weight along one dimension, in the same format."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from torch import Tensor

from fusedops._core.checks import BadArgument
from fusedops._triton_kernels.facts.codes import Flag
from fusedops._triton_kernels.facts.formats import SCALES, TABLE
from fusedops._triton_kernels.facts.rows import Part, up

from .checking import Checked, Stored
from .reference import block_scales, flat_bytes, unswizzled


def _of_stream(words: Tensor, dim: int, first_bit: int, bits: int) -> Tensor:
    (first, shift), count = divmod(first_bit, 32), up(bits, 32)
    if not shift:
        return words.narrow(dim, first, count)
    padded = torch.constant_pad_nd(
        words.movedim(dim, -1)[..., first : first + count + 1], [0, 1]
    ).long()
    moved = (padded[..., :count] & 0xFFFFFFFF | padded[..., 1 : count + 1] << 32) >> shift
    return moved.int().movedim(-1, dim).contiguous()


def entries_along(w: Checked, part: Part, axis: str, length: int) -> int:
    """How many entries a part would have along an axis, if the weight had this length."""
    shorter: Any = copy.copy(w)
    setattr(shorter, axis, length)
    if axis == "K" and hasattr(w, "groups") and not w.has(TABLE):
        shorter.groups = up(length, w.group)
    return part.sizes(shorter)[part.axes.index(axis)]


def _along(w: Checked, part: Part, tensor: Tensor, axis: str, start: int, length: int) -> Tensor:
    dim = part.axes.index(axis) - len(part.axes)
    if part.stream == axis:
        return _of_stream(tensor, dim, start * w.bits, length * w.bits)
    first, second, last = (
        entries_along(w, part, axis, at) for at in (start, start + 1, start + length)
    )
    if part.slot and length and entries_along(w, part, axis, 1) == tensor.shape[dim]:
        return tensor  # its scales serve the whole axis
    if first == second and length:
        raise BadArgument(f"start is {start}, which is inside a block of {part.name}")
    return tensor.narrow(dim, first, last - first)


def _of_flat(w: Checked, dim: int, start: int, length: int) -> Stored:
    """Every part runs over the flattened weight, in blocks, and nested scales in 256 blocks."""
    packed, absmax, offset, code, outer, table = w.tensors
    runs, inner = math.prod(w.shape[:dim]), math.prod(w.shape[dim + 1 :])
    first, count, run = start * inner, length * inner, w.shape[dim] * inner
    if first % w.group or (runs > 1 and (count % w.group or run % w.group)):
        raise BadArgument(f"start is {start} and length is {length}, which cuts a block of absmax")

    def cut(values: Tensor, per: int) -> Tensor:
        in_runs = values.flatten()[: runs * up(run, per)].view(runs, up(run, per))
        return in_runs.narrow(1, first // per, up(count, per)).flatten()

    if outer is not None and runs == 1 and first % (256 * w.group) == 0:
        outer = cut(outer, 256 * w.group)
    else:
        absmax, offset, outer, table = block_scales(w), None, None, None
    shape = [*w.shape[:dim], length, *w.shape[dim + 1 :]]
    tensors = (
        cut(flat_bytes(packed), 2).contiguous(),
        cut(absmax, w.group),
        offset,
        code,
        outer,
        table,
    )
    return Stored.of(w.row.name, [w.group, *shape], *tensors)


def narrowed(w: Checked, dim: int, start: int, length: int) -> Stored:
    """`dim` counts from the front, and the range lies inside it."""
    if w.row.flat:
        return _of_flat(w, dim, start, length)
    options = {name: getattr(w, name) for name in w.row.options}
    axis = "NK"[dim - len(w.stack)] if dim >= len(w.stack) else None
    tensors = list(w.tensors)
    if axis and (w.in_blocks or w.flags & Flag.SWIZZLED):  # plain matrices can be cut anywhere
        if w.in_blocks:
            tensors[0] = tensors[0].flatten(-2)
        else:
            tensors[SCALES], options["swizzled"] = unswizzled(w), False
        return narrowed(
            Checked(Stored.of(w.row.name, [*options.values()], *tensors)), dim, start, length
        )
    for slot, part in w.parts.items():
        tensor = tensors[slot]
        if tensor is None:
            continue
        if axis:
            tensors[slot] = (
                _along(w, part, tensor, axis, start, length) if axis in part.axes else tensor
            )
        elif not part.axes and not (part.shared and tensor.numel() == 1):
            tensors[slot] = tensor.reshape(*w.stack, -1).narrow(dim, start, length).contiguous()
        elif part.axes and tensor.dim() > len(part.axes):
            tensors[slot] = tensor.narrow(dim, start, length)
    if axis == "K" and "columns" in options:
        options["columns"] = length
    return Stored.of(w.row.name, [*options.values()], *tensors)
