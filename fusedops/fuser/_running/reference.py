"""A schedule in plain PyTorch: slow, but it gives the same bits on any device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._core.division import floor_divide
from fusedops._core.dtypes import round_once

from .._errors import FuseError
from .._graph.nodes import checked_integer
from .._graph.operations import OPERATIONS, register_of
from .._scheduling.loops import Access, Loop, Schedule, output_strides
from .._scheduling.pieces import targets_of
from .._scheduling.steps import Scalar


def _scalar(scalar: Scalar, arguments: Sequence[Any], device: torch.device) -> Tensor:
    number = scalar.constant if scalar.argument is None else arguments[scalar.argument]
    number = number.item() if isinstance(number, Tensor) else number
    if not scalar.dtype.is_floating_point:
        try:
            number = checked_integer(int(number), scalar.dtype, scalar.use)
        except FuseError as error:
            raise RuntimeError(f"fuse: {error}") from None
    exact = torch.tensor(
        number, dtype=torch.float64 if isinstance(number, float) else torch.int64, device="cpu"
    )
    register = register_of(scalar.dtype)
    return torch.full((), exact.to(register).item(), dtype=register, device=device)


def _view(tensor: Tensor, loop: Loop, access: Access) -> Tensor:
    sizes = [size if stride else 1 for size, stride in zip(loop.sizes, access.strides, strict=True)]
    return tensor.as_strided(
        sizes[::-1], access.strides[::-1], tensor.storage_offset() + access.offset
    )


def _reduced(loop: Loop, operation: str, values: Tensor, earlier: Tensor) -> Tensor:
    """By halves, so that the order does not depend on the device."""
    rank, join = len(loop.sizes), OPERATIONS[operation].reference
    assert join is not None
    rows = values.expand(loop.sizes[::-1]).reshape(
        *loop.sizes[::-1][: rank - loop.reduced_axes], -1
    )
    while (half := rows.shape[-1] // 2) > 0:
        rows = torch.cat(
            [join(rows[..., :half], rows[..., half : 2 * half]), rows[..., 2 * half :]], -1
        )
    result = rows.reshape(earlier.shape)
    return join(earlier, result) if loop.accumulates else result


@torch.no_grad()
def run_reference(schedule: Schedule, arguments: Sequence[Any]) -> list[Tensor]:
    device = schedule.device
    outputs = [
        torch.empty_strided(node.sizes, output_strides(node), dtype=node.dtype, device=device)
        for node in targets_of(schedule.graph)
    ]
    for loop in schedule._loops:
        values: list[Tensor] = []
        for step in loop.steps:
            operands = [values[operand] for operand in step.operands]
            if step.kind in ("load", "store"):
                access = loop.accesses[step.detail]
                value = _view(
                    (outputs if access.is_output else arguments)[access.tensor], loop, access
                )
                value = value.copy_(operands[0]) if step.kind == "store" else value
            elif step.kind == "reduce":
                access = loop.accesses[step.access]
                value = _view(outputs[access.tensor], loop, access)
                value.copy_(_reduced(loop, step.detail[1], operands[0], value))
            elif step.kind in ("scalar", "number"):
                value = _scalar(step.detail, arguments, device)
            elif step.kind == "divide_by":
                value = floor_divide(operands[0], _scalar(step.detail, arguments, device))
            elif step.kind == "convert":
                value = round_once(operands[0], step.dtype)
            else:
                reference = OPERATIONS[step.kind].reference
                assert reference is not None
                value = reference(*operands)
            values.append(value)
    return outputs[: len(schedule.graph.outputs)]
