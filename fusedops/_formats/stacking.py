"""Packed matrices of one format as one stack."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedops._core.checks import BadArgument
from fusedops._triton_kernels.facts.formats import ROWS

from .reference import block_scales, flat_bytes
from .weight import PackedWeight, checked_of, constructor_of, from_named, options_of, wrap


def _of_flat(weights: Sequence[PackedWeight]) -> PackedWeight:
    """bitsandbytes nests each matrix's scales on their own, so these become plain."""
    checked = [checked_of(weight) for weight in weights]
    first = checked[0]
    if first.count % first.group or any(
        not weight.code.equal(weights[0].code) for weight in weights
    ):
        raise BadArgument("their blocks or their codes differ")
    packed = torch.cat([flat_bytes(weight.packed) for weight in weights])
    absmax = torch.cat([block_scales(weight) for weight in checked])
    return PackedWeight.bnb4(
        packed, absmax, weights[0].code, first.group, [len(weights), *first.shape]
    )


def _tensors_of(weight: PackedWeight, needs_g_idx: bool) -> dict[str, Tensor]:
    tensors = weight.tensors
    if needs_g_idx and "g_idx" not in tensors:
        w = checked_of(weight)
        tensors["g_idx"] = (torch.arange(w.K, device=weight.device) // w.group).int()
    return tensors


def stack(weights: Sequence[PackedWeight]) -> PackedWeight:
    kinds = {(constructor_of(weight), *options_of(weight), *weight.shape) for weight in weights}
    if len(kinds) > 1:
        raise BadArgument("their formats differ")
    if ROWS[constructor_of(weights[0])].flat:
        return _of_flat(weights)
    needs_g_idx = any("g_idx" in weight.tensors for weight in weights)
    each = [_tensors_of(weight, needs_g_idx) for weight in weights]
    layouts = [{name: (tensor.dtype, tensor.shape) for name, tensor in one.items()} for one in each]
    if any(layout != layouts[0] for layout in layouts):
        raise BadArgument("their tensors differ")
    tensors = {name: torch.stack([one[name] for one in each]) for name in each[0]}
    return wrap(from_named(constructor_of(weights[0]), options_of(weights[0]), tensors))
