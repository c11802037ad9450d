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
def _join_columns(rows: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "add":
        joined = tl.sum(rows, 1)
    else:
        joined = tl.max(rows, 1) if KIND == "maximum" else tl.min(rows, 1)
        if rows.dtype.is_floating():
            sizes = tl.sum(tl.abs(rows), 1)  # NaN only if there is one
            joined = tl.where(sizes != sizes, float("nan"), joined)
    return joined


@triton.jit
def join_rows(values: tl.tensor, ROWS: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """Each vector is joined first, which keeps a thread's chain of roundings short."""
    if len(values.shape) == 2:
        values = _join_columns(values, KIND)
    return _join_columns(tl.reshape(values, (ROWS, values.numel // ROWS)), KIND)


@triton.jit
def across_rows(
    values: tl.tensor,
    inside: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """For each vector of a tile of ROWS rows, the reduction of its row."""
    vectors = _join_columns(tl.broadcast_to(values, SHAPE), KIND)
    neutral = identity(vectors.shape, vectors.dtype, KIND)
    joined = join_rows(tl.where(tl.reshape(inside, vectors.shape), vectors, neutral), ROWS, KIND)
    return tl.reshape(tl.broadcast_to(joined[:, None], (ROWS, SHAPE[0] // ROWS)), (SHAPE[0], 1))
