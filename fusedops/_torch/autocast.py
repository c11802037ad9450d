"""Under autocast a product casts x and the bias, as `F.linear` does. The weight stays as it is."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops._core.dtypes import FLOATS
from fusedops._ops.registry import Op
from fusedops._runtime.frames import runs_uncompiled


@runs_uncompiled
def _cast_and_call(op: Op, device: str, *given: Any) -> Tensor:
    dtype, args = torch.get_autocast_dtype(device), list(given)
    for at, (_, name) in enumerate(op.parameters[: len(args)]):
        if (name == "x" and getattr(args[at], "dtype", None) in FLOATS) or (
            name.startswith("bias") and args[at] is not None and args[at].is_floating_point()
        ):
            args[at] = args[at].to(dtype)
    torch.set_autocast_enabled(device, False)
    try:
        return op.overloads.default(*args)
    finally:
        torch.set_autocast_enabled(device, True)


def register(op: Op, library: torch.library.Library) -> None:
    for device in ("cpu", "cuda", "mps", "xpu"):
        library.impl(op.name, partial(_cast_and_call, op, device), f"Autocast{device.upper()}")
