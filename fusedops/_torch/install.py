"""Defines every op of the registry in PyTorch. Importing this module does it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops._ops.registry import OPS, Op, returned
from fusedops._runtime.native import callbacks

from . import autocast, autograd, batching, inductor, named_dtype

library = torch.library.Library("fusedops", "DEF")


def _schemas(op: Op) -> dict[str, str]:
    """The default comes first: a call that must try a second overload costs several times more."""
    schemas = {op.name: f"({op.arguments}) -> ({', '.join(['Tensor'] * len(op.outs))})"}
    if not op.writes:
        written = [f"Tensor({alias}!)" for alias in "abc"[: len(op.outs)]]
        outs = ", ".join(f"{kind} {name}" for kind, name in zip(written, op.outs, strict=True))
        schemas[f"{op.name}.out"] = f"({op.arguments}, *, {outs}) -> ({', '.join(written)})"
    return schemas


def _fake(op: Op, *args: Any, **outs: Tensor) -> Any:
    inductor.prepare()
    return returned(op.results(args, outs))


def _install(op: Op) -> None:
    tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.needs_exact_strides] * (op.lowering is None)]
    for name, schema in _schemas(op).items():
        library.define(name + schema, tags=tags)
        library.impl(name, op.on_other_devices, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fusedops::{name}", partial(_fake, op), lib=library)
    if not op.writes:
        library.impl(f"{op.name}.out", op.functionalized, "Functionalize")
    torch.library.register_vmap(
        f"fusedops::{op.name}", partial(batching.RULES[op.batching], op), lib=library
    )
    autograd.register(op, library)
    if op.autocasts:
        autocast.register(op, library)

    # C++ calls this where it has no kernel.
    parameters = [*map(" ".join, op.parameters), *(f"Tensor {name}" for name in op.outs)]
    callbacks.define(f"{op.name}({', '.join(parameters)}) -> ()")
    callbacks.impl(op.name, op.fill_with_reference, "CompositeExplicitAutograd")
    for skipped in ("Autograd", "ADInplaceOrView"):
        callbacks.impl(op.name, torch.library.fallthrough_kernel, skipped)
    if op.dtype_argument:
        named_dtype.define(op)


for _op in OPS.values():
    _install(_op)
