"""The table of ops. Adding a row defines both overloads, and gives them tests and benchmarks."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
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
ELEMENTWISE_OPS: dict[str, Op] = {}  # these also join fused functions
library = torch.library.Library("fusedops", "DEF")


@dataclass(frozen=True)
class Op:
    """`check`, `affine` and `reference` take the schema's arguments by position, none left out."""

    name: str
    arguments: str
    check: Callable[..., Result]
    # Valid arguments around a matrix of the given shape, on the given device.
    sample: Callable[[tuple[int, int], str], tuple[Any, ...]]
    # An op has one of these three. The first gives it a reference, batching and a lowering.
    affine: Callable[..., Affine] | None = None
    reference: Callable[..., Any] | None = None
    # The reference of a packed format. It takes no `out_dtype`, and gives float32.
    unpack: Callable[..., Tensor] | None = None
    outs: tuple[str, ...] = ("out",)  # a keyword of the `.out` overload per result

    @property
    def dtype_argument(self) -> str | None:
        found = re.search(r"ScalarType\?? (\w+)", self.arguments)
        return found[1] if found else None

    @property
    def has_gradient(self) -> bool:
        return self.affine is not None and not self.name.startswith("quantize")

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

    def checked(
        self, args: tuple[Any, ...], out: Tensor | None, out_scales: Tensor | None = None
    ) -> tuple[Result, list[Any]]:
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
                check_out("out", out, result, tensors)
                if result.scales:
                    check_tensor("out_scales", out_scales, REAL)
                    assert out_scales is not None
                    check_out("out_scales", out_scales, result.scales, tensors | {"out": out})
        except BadArgument as error:
            raise RuntimeError(f"{self.name}: {error}") from None
        if "out_dtype" in named:
            named["out_dtype"] = result.dtype
        return result, list(named.values())

    def as_affine(self, args: tuple[Any, ...], out_dtype: torch.dtype) -> Affine:
        assert self.affine is not None
        named = self.named(args) | {str(self.dtype_argument): out_dtype}
        return self.affine(*named.values())

    def refuse_tracked(self, outs: dict[str, Tensor]) -> None:
        """For kernels that write where autograd cannot see it. C++ tells it of the write."""
        for name, out in outs.items():
            if out.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(
                    f"{self.name}: out= does not support gradients, but {name} requires one"
                )

    def fake(self, *args: Any, **outs: Tensor) -> Any:
        inductor.prepare()
        return _returned(self._results(args, outs))

    def _results(self, args: tuple[Any, ...], outs: dict[str, Tensor]) -> list[Tensor]:
        """The tensors to write to, after all checks."""
        result, _ = self.checked(args, outs.get("out"), outs.get("out_scales"))
        if outs:
            self.refuse_tracked(outs)
            return [outs[name] for name in self.outs]
        return [_allocate(part, args[0]) for part in result.parts]

    @runs_uncompiled
    def on_other_devices(self, *args: Any, **outs: Tensor) -> Any:
        results = self._results(args, outs)
        enter_reference(self.name, args[0].device)
        self.fill_with_reference(*args, *results)
        return _returned(results)

    @runs_uncompiled
    def fill_with_reference(self, *args: Any) -> None:
        """The outs come last. C++ calls this, after its own checks, if it has no kernel."""
        inputs, outs = args[: -len(self.outs)], args[-len(self.outs) :]
        inputs = tuple(own.detach() if isinstance(own, Tensor) else own for own in inputs)
        dtype = outs[0].dtype
        with torch.no_grad():
            if self.reference:
                values = self.reference(*self.named(inputs).values())
            elif self.unpack:
                named = self.named(inputs)
                del named["out_dtype"]
                values = round_once(self.unpack(*named.values()), dtype)
            else:
                values = self.as_affine(inputs, dtype).reference(outs[0].shape)
            _copy(outs, values)

    def functionalized(self, *args: Any, **outs: Tensor) -> Any:
        """`out=` as a copy, which compilers can trace and `torch.func` can differentiate."""
        _, values = self.checked(args, outs["out"], outs.get("out_scales"))
        return _copy([outs[name] for name in self.outs], self.overloads.default(*values))


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _returned(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _copy(outs: Sequence[Tensor], values: Any) -> Any:
    return _returned([out.copy_(own) for out, own in zip(outs, as_tuple(values), strict=True)])


def _allocate(result: Result, like: Tensor) -> Tensor:
    strides = result_strides(result.shape, result.leaders)
    return like.new_empty_strided(result.shape, strides, dtype=result.dtype)


def _schemas(op: Op) -> dict[str, str]:
    """The default comes first: a call that must try a second overload costs several times more."""
    written = [f"Tensor({alias}!)" for alias in "ab"[: len(op.outs)]]
    outs = ", ".join(f"{kind} {name}" for kind, name in zip(written, op.outs, strict=True))
    return {
        op.name: f"({op.arguments}) -> ({', '.join(['Tensor'] * len(op.outs))})",
        f"{op.name}.out": f"({op.arguments}, *, {outs}) -> ({', '.join(written)})",
    }


def register(op: Op) -> None:
    OPS[op.name] = op
    tags = [torch.Tag.pt2_compliant_tag]
    if op.unpack:
        tags.append(torch.Tag.needs_exact_strides)  # some arguments must stay contiguous
    elif len(op.outs) == 1:
        ELEMENTWISE_OPS[op.name] = op
    for name, schema in _schemas(op).items():
        library.define(name + schema, tags=tags)
        library.impl(name, op.on_other_devices, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fusedops::{name}", op.fake, lib=library)
    library.impl(f"{op.name}.out", op.functionalized, "Functionalize")
    torch.library.register_vmap(f"fusedops::{op.name}", partial(run_batched, op), lib=library)
    autograd.register(op, library)

    outs = ", ".join(f"Tensor {name}" for name in op.outs)
    callbacks.define(f"{op.name}({op.required_arguments}, {outs}) -> ()")
    callbacks.impl(op.name, op.fill_with_reference, "CompositeExplicitAutograd")
    for skipped in ("Autograd", "ADInplaceOrView"):
        callbacks.impl(op.name, torch.library.fallthrough_kernel, skipped)
    if op.dtype_argument:
        named_dtype.define_twin(op)


def bytes_moved(args: tuple[Any, ...], results: Any) -> int:
    """The least traffic of a call: each input read once, and each result written once."""
    return sum(value.nbytes for value in (*args, *as_tuple(results)) if isinstance(value, Tensor))
