"""The table of ops. A row defines its overloads, and gives them tests and benchmarks.

An op that writes to an argument says so in its schema, as in `Tensor(a!) keys`. It has no `.out`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fusedops._core.affine import Affine
from fusedops._core.checks import BadArgument, Result, check_out, check_tensor
from fusedops._core.dtypes import REAL, RESULTS
from fusedops._core.strides import result_strides
from fusedops._formats.checking import Stored
from fusedops._runtime.frames import runs_uncompiled
from fusedops._runtime.paths import enter_reference

OPS: dict[str, Op] = {}
ELEMENTWISE_OPS: dict[str, Op] = {}  # these also join fused functions
_is_compiling = torch.compiler.is_compiling


class Parameter(NamedTuple):
    kind: str
    name: str


@dataclass(frozen=True)
class Op:
    """Its functions take the schema's arguments by position, none left out."""

    name: str
    arguments: str
    check: Callable[..., Result]
    # Valid arguments around a matrix of the given shape, on the given device.
    sample: Callable[[tuple[int, int], str], tuple[Any, ...]]
    # An op has one of these two: the form that gives it a reference, or a reference of its own.
    affine: Callable[..., Affine] | None = None
    reference: Callable[..., Any] | None = None
    outs: tuple[str, ...] = ("out",)  # a keyword of the `.out` overload per result

    # Which rule in fusedops/_torch/ applies. With no lowering it needs its inputs' exact strides.
    # A "composite" gradient is that of the reference, which calls other ops. That of a
    # "weight" raises in backward, and a "refused" one at once.
    gradient: Literal["affine", "product", "weight", "composite", "refused"] | None = None
    batching: Literal["axis", "blocks", "tokens", "per_sample"] = "per_sample"
    sharding: Literal["elementwise", "blocks"] | None = None
    lowering: Literal["affine", "chain", "reduction"] | None = None
    autocasts: bool = False  # as a matrix product does
    per_token: tuple[str, ...] = ()  # the tensors whose leading dimensions are the result's

    # If it dequantizes one format: the weight, and whether the result is that transposed.
    weight: Callable[..., tuple[Stored, bool]] | None = None
    # From the arguments by name, as users may spell them, to those that the op takes.
    respell: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    with_tensor_scale: str | None = None  # the op that does the same for a scale in a tensor

    @cached_property
    def parameters(self) -> list[Parameter]:
        return [
            Parameter(*declaration.partition("=")[0].split())
            for declaration in self.arguments.split(", ")
        ]

    @cached_property
    def writes(self) -> list[str]:
        return [name for kind, name in self.parameters if kind.endswith("!)")]

    @property
    def dtype_argument(self) -> str | None:
        return next((name for kind, name in self.parameters if kind.startswith("ScalarType")), None)

    @cached_property
    def overloads(self) -> Any:
        return getattr(torch.ops.fusedops, self.name)

    def call(self, out: Tensor | None, *args: Any) -> Tensor:
        """For the op's function. Other spellings are looked for only once a call has failed."""
        assert self.respell is not None
        overloads = getattr(torch.ops.fusedops, self.name)
        if not _is_compiling():
            try:
                return overloads.default(*args) if out is None else overloads.out(*args, out=out)
            except RuntimeError as error:
                if type(error) is not RuntimeError:  # not about an argument
                    raise
        try:
            names = [
                declaration.partition("=")[0].split()[1]
                for declaration in self.arguments.split(", ")
            ]
            args = tuple(self.respell(dict(zip(names, args, strict=True))).values())
        except BadArgument as error:
            raise RuntimeError(f"{self.name}: {error}") from None
        return overloads.default(*args) if out is None else overloads.out(*args, out=out)

    def named(self, args: tuple[Any, ...]) -> dict[str, Any]:
        """Every argument by name: the dispatcher drops trailing ones that equal their default."""
        schema = self.overloads.default._schema.arguments
        defaults = {argument.name: argument.default_value for argument in schema}
        return defaults | dict(zip(defaults, args, strict=False))

    def checked(
        self, args: tuple[Any, ...], out: Tensor | None, **other_outs: Any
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
            tensors = {key: value for key, value in named.items() if isinstance(value, Tensor)}
            for name in self.writes:
                written = tensors.pop(name)
                check_out(name, written, Result(written.shape, written.dtype, ()), tensors)
                tensors[name] = written
            if out is not None:
                check_out("out", out, result, tensors)
                tensors["out"] = out
                for name, part in zip(self.outs[1:], result.others, strict=True):
                    check_tensor(name, other_outs[name], REAL)
                    check_out(name, other_outs[name], part, tensors)
                    tensors[name] = other_outs[name]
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

    def results(self, args: tuple[Any, ...], outs: dict[str, Tensor]) -> list[Tensor]:
        """The tensors to write to, after all checks."""
        result, _ = self.checked(args, **{"out": None, **outs})
        if outs:
            self.refuse_tracked(outs)
            return [outs[name] for name in self.outs]
        return [_allocate(part, args[0]) for part in result.parts]

    @runs_uncompiled
    def on_other_devices(self, *args: Any, **outs: Tensor) -> Any:
        results = self.results(args, outs)
        enter_reference(self.name, args[0].device)
        self.fill_with_reference(*args, *results)
        return returned(results)

    @runs_uncompiled
    def fill_with_reference(self, *args: Any) -> None:
        """The outs come last. C++ calls this, after its own checks, if it has no kernel."""
        inputs, outs = args[: -len(self.outs)], args[-len(self.outs) :]
        inputs = tuple(value.detach() if isinstance(value, Tensor) else value for value in inputs)
        dtype = outs[0].dtype
        with torch.no_grad():
            if self.reference:
                named = self.named(inputs)
                values = self.reference(
                    *(named | {"out_dtype": dtype} if "out_dtype" in named else named).values()
                )
            else:
                values = self.as_affine(inputs, dtype).reference(outs[0].shape)
            _copy(outs, values)

    def functionalized(self, *args: Any, **outs: Tensor) -> Any:
        """`out=` as a copy, which compilers can trace and `torch.func` can differentiate."""
        _, values = self.checked(args, **outs)
        return _copy([outs[name] for name in self.outs], self.overloads.default(*values))


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def returned(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _copy(outs: Sequence[Tensor], values: Any) -> Any:
    return returned([out.copy_(value) for out, value in zip(outs, as_tuple(values), strict=True)])


def _allocate(result: Result, like: Tensor) -> Tensor:
    strides = result_strides(result.shape, result.leaders)
    return like.new_empty_strided(result.shape, strides, dtype=result.dtype)


# The traits of an op that has the affine form.
AFFINE_TRAITS: dict[str, Any] = {
    "batching": "axis",
    "sharding": "elementwise",
    "lowering": "affine",
}


def register(op: Op) -> Op:
    OPS[op.name] = op
    if op.lowering in ("affine", "chain"):
        ELEMENTWISE_OPS[op.name] = op
    return op


def bytes_moved(args: tuple[Any, ...], results: Any) -> int:
    """The least traffic of a call: each input read once, and each result written once."""
    return sum(value.nbytes for value in (*args, *as_tuple(results)) if isinstance(value, Tensor))
