"""How a weight's tensors run along one of its dimensions, so that each can be cut on its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from fusedops._core.checks import BadArgument
from fusedops._triton_kernels.facts.codes import Flag
from fusedops._triton_kernels.facts.formats import CODES, ROWS, SCALES, ZEROS

from .checking import Stored
from .cutting import entries_along
from .reference import block_scales, flat_bytes, unswizzled
from .weight import PackedWeight, checked_of, constructor_of, from_named, options_of, wrap


def separable(weight: PackedWeight, dim: int) -> PackedWeight:
    """The same values, in tensors that each have a dimension for `dim` or serve all of it."""
    w = checked_of(weight)
    tensors, options = list(w.tensors), options_of(weight)
    if w.row.flat:
        if w.K % w.group:
            raise BadArgument(f"its blocks of {w.group} run over the end of its rows")
        codes, scales = flat_bytes(tensors[CODES]), block_scales(w)
        blocks = [*w.shape[:-1], w.K // w.group]
        rows = codes.view(*blocks, w.group // 2), scales.view(*blocks, 1)
        return wrap(Stored.of(w.row.name, options, *rows, None, weight.code))
    for slot, part in w.parts.items():
        if w.has(slot) and part.shared and not part.axes and tensors[slot].numel() > 1:
            tensors[slot] = tensors[slot].reshape(w.stack)  # one for each matrix, in any shape
    if w.in_blocks:
        tensors[CODES] = tensors[CODES].flatten(-2)
    if w.flags & Flag.SWIZZLED:
        tensors[SCALES], options[w.row.options.index("swizzled")] = unswizzled(w), 0
    if w.row.name == "affine" and dim == len(w.stack) and options[0] > 1:
        for slot in filter(w.has, (SCALES, ZEROS)):
            rows = tensors[slot].repeat_interleave(min(options[0], w.N), -2)
            tensors[slot] = rows[..., : w.N, :].contiguous()
        options[0] = 1
    return wrap(Stored.of(w.row.name, options, *tensors))


def spans(weight: PackedWeight, dim: int, length: int, whole: int) -> dict[str, tuple[int, int]]:
    """For each tensor that is cut with `dim`: its dimension, and its size for that `length`.

    `weight` is separable, and a part of one with the size `whole`. Raises if `length` ends inside a
    block or a word.
    """
    w = checked_of(weight)
    axis = "NK"[dim - len(w.stack)] if dim >= len(w.stack) else None
    if w.row.flat:
        if axis == "K" and length % w.group:
            raise BadArgument(f"{length} is inside a block of absmax")
        return dict.fromkeys(
            ("packed", "absmax"), (dim, length // w.group if axis == "K" else length)
        )
    found = {}
    for slot, part in w.parts.items():
        if not w.has(slot):
            continue
        if not axis:
            if w.rank(slot) > len(part.axes) and (part.axes or len(w.tensors[slot]) == w.stack[0]):
                found[part.name] = dim, length
        elif axis in part.axes:
            one, size, more, most = (
                entries_along(w, part, axis, at) for at in (1, length, length + 1, whole)
            )
            if slot != CODES and axis == "K" and one == most:
                continue
            is_inside = length * w.bits % 32 if part.stream == axis else size == more
            if is_inside and length != whole:
                raise BadArgument(f"{length} is inside a block of {part.name}")
            found[part.name] = w.rank(slot) + part.axes.index(axis) - len(part.axes), size
    return found


def options_for(format: str, options: Sequence[int], shape: Sequence[int]) -> list[int]:
    """Those of a weight like this one, with another shape."""
    row, options = ROWS[format], [*options]
    if row.flat:
        options[len(row.options) :] = shape
    if "columns" in row.options:
        options[row.options.index("columns")] = shape[-1]
    return options


def with_tensors(
    weight: PackedWeight, tensors: Mapping[str, Tensor], shape: Sequence[int]
) -> PackedWeight:
    """A weight of the same format and of this shape, in which these tensors replace others."""
    named, format = weight.tensors | dict(tensors), constructor_of(weight)
    if ROWS[format].flat:
        named = {name: tensor.contiguous() for name, tensor in named.items()}
    return wrap(from_named(format, options_for(format, options_of(weight), shape), named))
