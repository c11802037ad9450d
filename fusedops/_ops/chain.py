"""cast_floordiv: a chain of floor divisions and casts."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedops._core.checks import BadArgument, Result, check_tensor, names_of
from fusedops._core.division import floor_divide, wrap
from fusedops._core.dtypes import CHAIN, compute_dtype, name_of, round_once
from fusedops._core.samples import random_int8
from fusedops._core.symbolic import varies
from fusedops._runtime.native import callbacks

from .registry import Op, register

DTYPE_BY_NAME = {name_of(dtype): dtype for dtype in CHAIN}
_NAME_BY_DTYPE: dict[object, str] = {dtype: name for name, dtype in DTYPE_BY_NAME.items()}


def _check(x: Tensor, divisors: list[int], dtypes: list[str]) -> Result:
    check_tensor("x", x, CHAIN)
    if not divisors or len(divisors) != len(dtypes):
        raise BadArgument(
            f"divisors has {len(divisors)} entries and dtypes has {len(dtypes)}, but each step "
            "needs one of both, and there must be a step"
        )
    for step, name in enumerate(dtypes):
        if name not in DTYPE_BY_NAME:
            raise BadArgument(f"dtypes[{step}] is {name}, but must be one of {names_of(CHAIN)}")
    dtype = x.dtype
    for step, (divisor, name) in enumerate(zip(divisors, dtypes, strict=True)):
        if wrap(divisor, dtype) == 0:
            raise BadArgument(
                f"divisors[{step}] is {divisor}, which divides {name_of(dtype)} by zero"
            )
        dtype = DTYPE_BY_NAME[name]
    return Result(x.shape, dtype, (x,))


def _floor_divide(x: Tensor, divisor: int) -> Tensor:
    b = torch.full((), wrap(divisor, x.dtype), device=x.device)
    if not x.dtype.is_floating_point:
        return floor_divide(x.long(), b).to(x.dtype)
    real = compute_dtype(x.dtype)
    return round_once(floor_divide(x.to(real), b.to(real)), x.dtype)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        return round_once(x.to(compute_dtype(dtype)), dtype)
    if x.dtype.is_floating_point:
        x = x.to(compute_dtype(x.dtype)).to(torch.int64 if dtype == torch.int64 else torch.int32)
    return x.to(dtype)


def _reference(x: Tensor, divisors: list[int], dtypes: list[str]) -> Tensor:
    for divisor, name in zip(divisors, dtypes, strict=True):
        x = _cast(_floor_divide(x, divisor), DTYPE_BY_NAME[name])
    return x


register(
    Op(
        "cast_floordiv",
        "Tensor x, int[] divisors, str[] dtypes",
        _check,
        lambda shape, device: (random_int8(shape, device), [1, 2], ["int16", "uint8"]),
        reference=_reference,
        batching="axis",
        sharding="elementwise",
        lowering="chain",
    )
)
_ops = torch.ops.fusedops
_is_compiling = torch.compiler.is_compiling


def _fake_of_varying(x: Tensor, divisors: list[int], dtypes: list[str]) -> Tensor:
    """The real call checks the divisors."""
    return _ops.cast_floordiv.default(x, [1] * len(divisors), dtypes)


# A second op for divisors that change between compiled calls, whose values `int[]` would fix.
callbacks.define("cast_floordiv_by(Tensor x, SymInt[] divisors, str[] dtypes) -> Tensor")
callbacks.impl(
    "cast_floordiv_by", lambda *args: _ops.cast_floordiv(*args), "CompositeExplicitAutograd"
)
callbacks.impl("cast_floordiv_by", torch.library.fallthrough_kernel, "Autograd")
cast_floordiv_by = torch.ops._fusedops.cast_floordiv_by.default
torch.library.register_fake(cast_floordiv_by, _fake_of_varying, lib=callbacks)


def cast_floordiv(
    x: Tensor,
    divisors: Sequence[int],
    dtypes: Sequence[torch.dtype | str],
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`x = (x // divisor).to(dtype)` for each pair in turn, in one pass over memory.

    Integer steps floor and wrap in their dtype. Float steps use Python's algorithm.

    Args:
        x: uint8, int8, uint16, int16, int32, int64, float8_e4m3fn, float8_e5m2, float16, bfloat16,
            float32 or float64.
        divisors: one integer per step. None may be zero in the dtype that it divides.
        dtypes: one of the same dtypes per step, or its name, such as "int16".
        out: where to write the result. It must have its shape and dtype, and not overlap `x`.
    """
    names = [_NAME_BY_DTYPE.get(dtype) or str(dtype) for dtype in dtypes]
    if _is_compiling() and out is None and any(varies(divisor) for divisor in divisors):
        return cast_floordiv_by(x, divisors, names)
    if out is None:
        return _ops.cast_floordiv.default(x, divisors, names)
    return _ops.cast_floordiv.out(x, divisors, names, out=out)
