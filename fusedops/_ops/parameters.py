"""Checks of scales and zero points, for quantize and dequantize. It mirrors parameters.cpp.

`name` is that of the tensor `x` which they belong to.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusedops._core import dtypes
from fusedops._core.checks import BadArgument, check_device, check_tensor, is_host_scalar
from fusedops._core.symbolic import agree, surely
from fusedops._formats.spelling import from_array, with_shape


def _by_name(
    name: str, x: Tensor, scales: Tensor, zero_points: Tensor | None, *, single: bool = False
) -> dict[str, Tensor]:
    """Checks dtypes and devices."""
    plural = "" if single else "s"
    parameters = {f"scale{plural}": scales}
    if zero_points is not None:
        parameters[f"zero_point{plural}"] = zero_points
    allowed = (dtypes.SCALES, dtypes.ZERO_POINTS)
    for (parameter, tensor), choices in zip(parameters.items(), allowed, strict=False):
        check_tensor(parameter, tensor, choices)
        if not (single and is_host_scalar(tensor)):
            check_device(parameter, tensor, name, x)
    return parameters


def check_per_tensor(name: str, x: Tensor, scale: Tensor, zero_point: Tensor | None) -> None:
    for parameter, tensor in _by_name(name, x, scale, zero_point, single=True).items():
        if tensor.numel() != 1:
            raise BadArgument(
                f"{parameter} must have one element, but has shape {list(tensor.shape)}"
            )


def check_per_channel(
    name: str, x: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int
) -> None:
    parameters = _by_name(name, x, scales, zero_points)
    shape = list(x.shape)
    if not -x.dim() <= axis < x.dim():
        raise BadArgument(f"axis {axis} is out of range for {name} (shape {shape})")
    axis %= x.dim()
    for parameter, tensor in parameters.items():
        if tensor.dim() > 1 and sum(not surely(size == 1) for size in tensor.shape) > 1:
            raise BadArgument(
                f"{parameter} must be a vector, apart from dimensions of size 1, but has shape "
                f"{list(tensor.shape)}"
            )
        if not agree([count := tensor.numel()], [shape[axis]]):
            hint = f"; did you mean axis={shape.index(count)}?" if count in shape else ""
            raise BadArgument(
                f"{parameter} has {count} elements, but {name} has {shape[axis]} along axis {axis} "
                f"(shape {shape}){hint}"
            )


def block_counts(shape: Sequence[int], block_size: Sequence[int]) -> list[int]:
    return [(size + block - 1) // block for size, block in zip(shape, block_size, strict=True)]


def check_block_size(name: str, x: Tensor, block_size: list[int]) -> list[int]:
    """Returns the number of blocks along each dimension."""
    if len(block_size) != x.dim() or any(block < 1 for block in block_size):
        raise BadArgument(
            f"block_size is {block_size}, but needs one positive entry per dimension of {name} "
            f"(shape {list(x.shape)})"
        )
    return block_counts(x.shape, block_size)


def check_per_block(
    name: str, x: Tensor, scales: Tensor, zero_points: Tensor | None, block_size: list[int]
) -> None:
    parameters = _by_name(name, x, scales, zero_points)
    counts = check_block_size(name, x, block_size)
    for parameter, tensor in parameters.items():
        if not agree(tensor.shape, counts):
            raise BadArgument(
                f"{parameter} has shape {list(tensor.shape)}, but {name} (shape {list(x.shape)}) "
                f"in blocks of {block_size} needs {counts}"
            )


def respelled(arguments: dict[str, Any]) -> dict[str, Any]:
    """To dequantize: arrays, and scales that are single or have other dimensions of size 1."""
    arguments = {name: from_array(name, value) for name, value in arguments.items()}
    q, blocks = arguments["q"], arguments.get("block_size")
    axis: Any = arguments.get("axis")
    if not isinstance(q, Tensor) or not (
        blocks or (isinstance(axis, int) and -q.dim() <= axis < q.dim())
    ):
        return arguments
    counts = check_block_size("q", q, list(blocks)) if blocks else [q.shape[axis]]
    return arguments | {
        name: with_shape(arguments[name], counts, may_be_single=True)
        for name in ("scales", "zero_points")
        if isinstance(arguments[name], Tensor)
    }
