"""The table of ops. Adding a row defines both overloads, and gives them tests and benchmarks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .checks import BadArgument, Result, check_out, check_tensor
from .dtypes import REAL, RESULTS
from .runtime.native import callbacks
from .runtime.paths import enter_reference
from .strides import result_strides

OPS: dict[str, Op] = {}
library = torch.library.Library("fusedops", "DEF")


@dataclass(frozen=True)
class Op:
    """`check` and `reference` take the schema's arguments, all positional, none left out."""

    name: str
    arguments: str
    check: Callable[..., Result]
    # Gets a dtype for `out_dtype`, and may return any strides.
    reference: Callable[..., Tensor]
    # Valid arguments around a matrix of the given shape, on the given device.
    sample: Callable[[tuple[int, int], str], tuple[Any, ...]]

    @property
    def overloads(self) -> Any:
        return getattr(torch.ops.fusedops, self.name)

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

    def fake(self, *args: Any, out: Tensor | None = None) -> Tensor:
        result, _ = self.checked(args, out)
        return _allocate(result) if out is None else out

    def on_other_devices(self, *args: Any, out: Tensor | None = None) -> Tensor:
        result, values = self.checked(args, out)
        enter_reference(self.name, args[0].device)
        return (_allocate(result) if out is None else out).copy_(self.reference(*values))

    def fill_with_reference(self, *args: Any) -> None:
        """What C++ calls, after its own checks, when it has no kernel. The last argument is out."""
        *inputs, out = args
        named = self.named(tuple(inputs))
        if "out_dtype" in named:
            named["out_dtype"] = out.dtype
        with torch.no_grad():
            out.copy_(self.reference(*named.values()))

    def functionalized(self, *args: Any, out: Tensor) -> Tensor:
        """Compilers cannot trace an op that returns its mutated argument."""
        _, values = self.checked(args, out)
        return out.copy_(self.overloads.default(*values))


def _allocate(result: Result) -> Tensor:
    strides = result_strides(result.shape, result.leaders)
    return result.leaders[0].new_empty_strided(result.shape, strides, dtype=result.dtype)


def register(op: Op) -> None:
    OPS[op.name] = op
    # The default comes first: a call that has to try a second overload costs several times more.
    for name, ending in (
        (op.name, ") -> Tensor"),
        (f"{op.name}.out", ", *, Tensor(a!) out) -> Tensor(a!)"),
    ):
        library.define(f"{name}({op.arguments}{ending}", tags=torch.Tag.pt2_compliant_tag)
        library.impl(name, op.on_other_devices, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fusedops::{name}", op.fake, lib=library)
    library.impl(f"{op.name}.out", op.functionalized, "Functionalize")

    callbacks.define(f"{op.name}({op.arguments.replace('=None', '')}, Tensor out) -> ()")
    callbacks.impl(op.name, op.fill_with_reference, "CompositeExplicitAutograd")
    for skipped in ("Autograd", "ADInplaceOrView"):
        callbacks.impl(op.name, torch.library.fallthrough_kernel, skipped)


def tensors_in(*values: Any) -> Iterator[Tensor]:
    return (value for value in values if isinstance(value, Tensor))


def bytes_moved(args: tuple[Any, ...], result: Tensor) -> int:
    """The least traffic of a call: each input read once, and the result written once."""
    return sum(tensor.nbytes for tensor in tensors_in(*args, result))
