"""Argument checks for fake tensors and other devices. csrc/ has the same for CPU and CUDA."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .dtypes import REAL, name_of


class BadArgument(Exception):
    """Becomes a RuntimeError that starts with the op's name."""


class Result(NamedTuple):
    """What a valid call returns."""

    shape: Sequence[int]
    dtype: torch.dtype
    leaders: tuple[Tensor, ...]  # the inputs whose strides it follows; with none it is contiguous
    is_flat: bool = False  # whether `out` has to be contiguous
    others: tuple[Result, ...] = ()  # the op's further results

    @property
    def parts(self) -> tuple[Result, ...]:
        return (self, *self.others)


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        given = name_of(dtype) if dtype in REAL else "a complex, quantized or packed dtype"
        may_be_exponents = dtype in (torch.uint8, torch.int8) and torch.float8_e8m0fnu in allowed
        cure = (
            f"; if it holds MX exponents, pass {name}.view(torch.float8_e8m0fnu)" * may_be_exponents
        )
        raise BadArgument(f"{name} is {given}, but must be one of {names_of(allowed)}{cure}")


def names_of(dtypes: Sequence[torch.dtype]) -> str:
    return ", ".join(map(name_of, dtypes))


def check_tensor(name: str, tensor: Tensor | None, dtypes: Sequence[torch.dtype]) -> None:
    if tensor is None:
        raise BadArgument(f"{name} must be a tensor, but is None")
    if tensor.layout != torch.strided:
        raise BadArgument(f"{name} must be a dense tensor, but has layout {tensor.layout}")
    check_dtype(name, tensor.dtype, dtypes)


def check_device(name: str, tensor: Tensor, leader_name: str, leader: Tensor) -> None:
    if tensor.device != leader.device:
        raise BadArgument(f"{name} is on {tensor.device}, but {leader_name} is on {leader.device}")


def check_contiguous(name: str, tensor: Tensor) -> None:
    if not tensor.is_contiguous():
        raise BadArgument(
            f"{name} must be contiguous, but has shape {list(tensor.shape)} and strides "
            f"{list(tensor.stride())}"
        )


def is_host_scalar(tensor: Tensor) -> bool:
    """As in eager, a 0-dim CPU tensor goes with tensors on any device."""
    return tensor.dim() == 0 and tensor.device.type == "cpu"


def _byte_range(tensor: Tensor) -> range:
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return range(first * tensor.itemsize, (first + reach + 1) * tensor.itemsize)


def share_memory(first: Tensor, second: Tensor) -> bool | None:
    """Whether the spans of their bytes meet. None if one has no storage to ask."""
    if {type(first), type(second)} - {Tensor, torch.nn.Parameter}:
        return None
    try:
        if first.untyped_storage() is not second.untyped_storage():
            return False
    except NotImplementedError:  # a tensor of `torch.func`
        return None
    one, other = _byte_range(first), _byte_range(second)
    return one.start < other.stop and other.start < one.stop


def check_out(role: str, out: Tensor, result: Result, inputs: dict[str, Tensor]) -> None:
    if result.is_flat:
        check_contiguous(role, out)
    check_device(role, out, *next(iter(inputs.items())))
    if out.dtype != result.dtype:
        given, needed = name_of(out.dtype), name_of(result.dtype)
        raise BadArgument(f"{role} is {given}, but the result is {needed}")
    shape, needed_shape = list(out.shape), list(result.shape)
    if shape != needed_shape:
        raise BadArgument(f"{role} has shape {shape}, but the result has shape {needed_shape}")
    if out.numel() == 0:
        return
    reach = 0
    for stride, size in sorted(zip(out.stride(), shape, strict=True)):
        if size > 1 and stride <= reach:
            strides = list(out.stride())
            raise BadArgument(f"{role} overlaps itself (shape {shape}, strides {strides})")
        reach += (size - 1) * stride
    for name, tensor in inputs.items():
        # Views with gaps may interleave. They pass, as the reference reads before it writes.
        if share_memory(out, tensor) and out.is_contiguous() and tensor.is_contiguous():
            raise BadArgument(f"{role} overlaps {name}; pass separate memory")
