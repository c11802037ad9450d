"""Other ways in which checkpoints and their readers hold the same tensors. Each becomes a view."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fusedops._core.checks import BadArgument
from fusedops._core.dtypes import named
from fusedops._core.symbolic import surely
from fusedops._triton_kernels.facts.formats import TABLE
from fusedops._triton_kernels.facts.rows import Part

from .checking import Checked

_SAME_BITS = {torch.int8: "uint8", torch.float4_e2m1fn_x2: "uint8", torch.uint32: "int32"}


def from_array(name: str, value: Any) -> Any:
    """A NumPy array as a tensor on the same memory, also if that is a read-only map of a file."""
    if isinstance(value, (Tensor, int)) or not hasattr(value, "__array_interface__"):
        return value
    import numpy

    array = numpy.asarray(value)
    dtype = getattr(torch, array.dtype.name, None)  # also for those of ml_dtypes
    if not isinstance(dtype, torch.dtype) or not array.dtype.isnative:
        raise BadArgument(f"{name} is an array of {array.dtype.str}, which torch has no dtype for")
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    bits = array.view(f"i{array.itemsize}") if array.itemsize <= 8 else array
    # torch would warn that it cannot keep the memory read-only. No op writes to an input.
    writable = bits.__array_interface__ | {"data": (bits.ctypes.data, False)}
    return torch.from_numpy(
        numpy.asarray(SimpleNamespace(__array_interface__=writable, keep=bits))
    ).view(dtype)


def with_shape(tensor: Tensor, shape: Sequence[Any], may_be_single: bool) -> Tensor:
    """Adds or drops dimensions of size 1. With the right rank they might stand for other axes."""
    if may_be_single and surely(tensor.numel() == 1):
        return tensor.reshape([1] * len(shape)).expand(*shape) if shape else tensor.reshape(())
    actual, wanted = (
        [size for size in sizes if not surely(size == 1)] for sizes in (tensor.shape, shape)
    )
    fits = len(actual) == len(wanted) and all(
        surely(a == b) for a, b in zip(actual, wanted, strict=True)
    )
    return tensor.reshape(shape) if fits and tensor.dim() != len(shape) else tensor


class Respelled(Checked):
    """Its `tensors` are in the one spelling that the ops take."""

    def admitted(self, part: Part, tensor: Any) -> Any:
        tensor = from_array(part.name, tensor)
        if tensor is not None and not isinstance(tensor, Tensor):
            raise BadArgument(f"{part.name} is a {type(tensor).__name__}, but must be a tensor")
        if tensor is not None:
            same_bits = _SAME_BITS.get(tensor.dtype)
            if same_bits in part.dtypes and tensor.dtype not in named(part.dtypes):
                tensor = tensor.view(getattr(torch, str(same_bits)))
            elif part.optional and part.axes == "K" and surely(tensor.numel() == 0):
                tensor = None  # GPTQ's writers save an empty g_idx for none
        return super().admitted(part, tensor)

    def shaped(self, part: Part, tensor: Tensor, shape: list[Any]) -> Tensor:
        # Bytes and packed words are never one for all: a single one is more likely a cut file.
        is_value = tensor.is_floating_point() or "float32" in part.dtypes
        may_be_single = is_value and part.slot != TABLE
        return super().shaped(part, with_shape(tensor, shape, may_be_single), shape)
