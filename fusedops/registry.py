"""The table of ops. Adding a row defines both overloads, and gives them tests and benchmarks."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import autograd, inductor, named_dtype
from .affine import Affine
from .batching import run_batched
from .checks import BadArgument, Result, check_out, check_tensor
from .dtypes import REAL, RESULTS, round_once
from .runtime.frames import runs_uncompiled
from .runtime.native import callbacks
from .runtime.paths import enter_reference
from .strides import result_strides

OPS: dict[str, Op] = {}
ELEMENTWISE_OPS: dict[str, Op] = {}  # these also fuse and shard
library = torch.library.Library("fusedops", "DEF")


@dataclass(frozen=True)
class Op:
    """`check`, `affine` and `reference` take the schema's arguments by position, none left out."""

    name: str
    arguments: str
    check: Callable[..., Result]
    # Valid arguments around a matrix of the given shape, on the given device.
    sample: Callable[[tuple[int, int], str], tuple[Any, ...]]
    # An op has one of these three. The first gives it a reference, gradients and a lowering.
    affine: Callable[..., Affine] | None = None
    reference: Callable[..., Tensor] | None = None
    # The reference of a packed format. It takes no `out_dtype`, and gives float32.
    unpack: Callable[..., Tensor] | None = None

    @property
    def overloads(self) -> Any:
        return getattr(torch.ops.fusedops, self.name)

    @property
    def required_arguments(self) -> str:
        """The schema's arguments without their defaults."""
        return re.sub(r"=\w+", "", self.arguments)

    def named(self, args: tuple[Any, ...]) -> dict[str, Any]:
        """Every argument by name: the dispatcher drops trailing ones that equal their default."""
        schema = self.overloads.default._schema.arguments
        defaults = {argument.name: argument.default_value for argument in schema}
        return defaults | dict(zip(defaults, args, strict=False))

    def checked(self, args: tuple[Any, ...], out: Tensor | None) -> tuple[Result, list[Any]]:
        """The result's description, and the arguments with `out_dtype` filled in."""
        named = self.named(args)
        try:
            if out is not None:
                inherits = named.get("out_dtype", out.dtype) is None
                check_tensor("out", out, RESULTS if inherits else REAL)
                if inherits:
                    named["out_dtype"] = out.dtype
            result = self.check(*named.values())
            if out is not None:
                tensors = {key: value for key, value in named.items() if isinstance(value, Tensor)}
                check_out(out, result, tensors)
        except BadArgument as error:
            raise RuntimeError(f"{self.name}: {error}") from None
        if "out_dtype" in named:
            named["out_dtype"] = result.dtype
        return result, list(named.values())

    def as_affine(self, args: tuple[Any, ...], out_dtype: torch.dtype) -> Affine:
        assert self.affine is not None
        return self.affine(*(self.named(args) | {"out_dtype": out_dtype}).values())

    def fake(self, *args: Any, out: Tensor | None = None) -> Tensor:
        inductor.prepare()
        result, _ = self.checked(args, out)
        return _allocate(result, args[0]) if out is None else out

    @runs_uncompiled
    def on_other_devices(self, *args: Any, out: Tensor | None = None) -> Tensor:
        result, _ = self.checked(args, out)
        enter_reference(self.name, args[0].device)
        out = _allocate(result, args[0]) if out is None else out
        self.fill_with_reference(*args, out)
        return out

    @runs_uncompiled
    def fill_with_reference(self, *args: Any) -> None:
        """The last argument is out. C++ calls this, after its own checks, if it has no kernel."""
        inputs, out = args[:-1], args[-1]
        with torch.no_grad():
            if self.reference:
                out.copy_(self.reference(*inputs))
            elif self.unpack:
                named = self.named(inputs)
                del named["out_dtype"]
                out.copy_(round_once(self.unpack(*named.values()), out.dtype))
            else:
                out.copy_(self.as_affine(inputs, out.dtype).reference(out.shape))

    def functionalized(self, *args: Any, out: Tensor) -> Tensor:
        """Compilers cannot trace an op that returns its mutated argument."""
        _, values = self.checked(args, out)
        return out.copy_(self.overloads.default(*values))


def _allocate(result: Result, like: Tensor) -> Tensor:
    strides = result_strides(result.shape, result.leaders)
    return like.new_empty_strided(result.shape, strides, dtype=result.dtype)


def register(op: Op) -> None:
    OPS[op.name] = op
    tags = [torch.Tag.pt2_compliant_tag]
    if op.unpack:
        tags.append(torch.Tag.needs_exact_strides)  # some arguments must stay contiguous
    else:
        ELEMENTWISE_OPS[op.name] = op
    # The default comes first: a call that has to try a second overload costs several times more.
    for name, ending in (
        (op.name, ") -> Tensor"),
        (f"{op.name}.out", ", *, Tensor(a!) out) -> Tensor(a!)"),
    ):
        library.define(f"{name}({op.arguments}{ending}", tags=tags)
        library.impl(name, op.on_other_devices, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fusedops::{name}", op.fake, lib=library)
    library.impl(f"{op.name}.out", op.functionalized, "Functionalize")
    torch.library.register_vmap(f"fusedops::{op.name}", partial(run_batched, op), lib=library)
    # An op without a gradient returns a tensor that requires none, and pays nothing for autograd.
    kernels = autograd.kernels_of(op) if op.affine else (torch.library.fallthrough_kernel,) * 2
    for name, kernel in zip((op.name, f"{op.name}.out"), kernels, strict=True):
        library.impl(name, kernel, "Autograd", with_keyset=True)

    callbacks.define(f"{op.name}({op.required_arguments}, Tensor out) -> ()")
    callbacks.impl(op.name, op.fill_with_reference, "CompositeExplicitAutograd")
    for skipped in ("Autograd", "ADInplaceOrView"):
        callbacks.impl(op.name, torch.library.fallthrough_kernel, skipped)
    if "out_dtype" in op.arguments:
        named_dtype.define_twin(op)


def bytes_moved(args: tuple[Any, ...], *results: Tensor) -> int:
    """The least traffic of a call: each input read once, and each result written once."""
    return sum(value.nbytes for value in (*args, *results) if isinstance(value, Tensor))
