"""For each op with a dtype, a private one that takes it by name.

Before torch 2.13, AOTInductor hands a custom op the wrong dtype: float16 arrives as float32. There,
compiled packages call these instead, so their names and schemas must not change.
"""

from __future__ import annotations

from typing import Any

import torch

from fusedops._ops.registry import Op
from fusedops._runtime.native import callbacks

NEEDED_BY_AOT_INDUCTOR = torch.__version__ < "2.13"


def op_for(op: Op) -> Any:
    return getattr(torch.ops._fusedops, f"{op.name}_as").default


def define(op: Op) -> None:
    argument = str(op.dtype_argument)

    def call(*args: Any) -> Any:
        named = op.named(args)
        named[argument] = getattr(torch, named[argument])
        return op.overloads.default(*named.values())

    arguments = ", ".join(
        f"{'str' if name == argument else kind} {name}" for kind, name in op.parameters
    )
    callbacks.define(f"{op.name}_as({arguments}) -> ({', '.join(['Tensor'] * len(op.outs))})")
    callbacks.impl(f"{op.name}_as", call, "CompositeExplicitAutograd")
    torch.library.register_fake(op_for(op), call, lib=callbacks)
