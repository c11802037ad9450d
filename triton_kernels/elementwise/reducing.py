"""The reductions of fused functions. KIND is "add", "maximum" or "minimum", and NaN wins."""

import triton
import triton.language as tl


@triton.constexpr_function
def _neutral(dtype: tl.dtype, kind: str) -> float:
    if kind == "add":
        return 0
    if dtype.is_floating():
        return float("-inf" if kind == "maximum" else "inf")
    return dtype.get_int_min_value() if kind == "maximum" else dtype.get_int_max_value()


@triton.jit
def identity(SHAPE: tl.constexpr, DTYPE: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    return tl.full(SHAPE, _neutral(DTYPE, KIND), DTYPE)


@triton.jit
def join(a: tl.tensor, b: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "add":
        joined = a + b
    elif KIND == "maximum":
        joined = tl.where((b > a) | (b != b), b, a)
    else:
        joined = tl.where((b < a) | (b != b), b, a)
    return joined


@triton.jit
def join_rows(values: tl.tensor, ROWS: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    rows = tl.reshape(values, (ROWS, values.numel // ROWS))
    if KIND == "add":
        joined = tl.sum(rows, 1)
    else:
        joined = tl.max(rows, 1) if KIND == "maximum" else tl.min(rows, 1)
        if rows.dtype.is_floating():
            joined = tl.where(tl.max((rows != rows).to(tl.int32), 1) != 0, float("nan"), joined)
    return joined
