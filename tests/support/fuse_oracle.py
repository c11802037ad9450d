"""Each step of a fused function in NumPy. Eager only names the dtypes and takes the views."""

import math

import ml_dtypes
import mpmath
import numpy as np
import oracle
import torch
from oracle import to_numpy, to_torch

DTYPES = [torch.bool, *oracle.CHAIN]
ARITHMETIC = [dtype for dtype in DTYPES if dtype not in (*oracle.FLOAT8, torch.uint16)]
KEEP_SCALARS_WIDE = ("add", "sub", "mul", "div", "floor_divide")


def _python_remainder(a, b):
    """NumPy's, but with eager's sign of zero."""
    rest = np.remainder(a, b)
    return (
        np.where(rest == 0, np.copysign(0, a), rest).astype(a.dtype)
        if a.dtype.kind == "f"
        else rest
    )


FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floor_divide": np.floor_divide,
    "remainder": _python_remainder,
    "minimum": lambda a, b: np.where(a == b, a, np.minimum(a, b)),
    "maximum": lambda a, b: np.where(a == b, a, np.maximum(a, b)),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "bitwise_left_shift": np.left_shift,
    "bitwise_right_shift": np.right_shift,
    "bitwise_not": np.invert,
    "abs": np.abs,
    "neg": np.negative,
    "square": np.square,
    "reciprocal": np.reciprocal,
    "sqrt": np.sqrt,
    "relu": lambda a: np.where(a < 0, np.zeros_like(a), a),
    "floor": lambda a: np.floor(a) if a.dtype.kind == "f" else a,
    "ceil": lambda a: np.ceil(a) if a.dtype.kind == "f" else a,
    "trunc": lambda a: np.trunc(a) if a.dtype.kind == "f" else a,
    "round": lambda a: np.rint(a) if a.dtype.kind == "f" else a,
}
BINARY = list(FUNCTIONS)[:19]
UNARY = list(FUNCTIONS)[19:]


def _error_function(name):
    @mpmath.workdps(25)
    def precisely(value):
        usual = getattr(math, name)(value)
        is_hard = 0 < abs(value) < 30
        return np.longdouble(str(getattr(mpmath, name)(float(value))) if is_hard else usual)

    def function(values):
        one = getattr(math, name) if values.dtype == np.float64 else precisely
        return np.vectorize(one, [values.dtype])(values)

    return function


# What a GPU takes from libdevice, by torch's names.
LIBRARY = {
    **{
        name: getattr(np, name)
        for name in [
            "sin",
            "cos",
            "tan",
            "sinh",
            "cosh",
            "exp2",
            "expm1",
            "log2",
            "log10",
            "log1p",
            "hypot",
            "copysign",
        ]
    },
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2"]
    },
    "pow": np.power,
    "erf": _error_function("erf"),
    "erfc": _error_function("erfc"),
}


def _compute_type(dtype):
    if not dtype.is_floating_point:
        return oracle.numpy_dtype(dtype)
    return np.dtype(np.float64 if dtype == torch.float64 else np.float32)


def _finish(values, dtype):
    return to_torch(oracle.round_once(values, dtype) if dtype.is_floating_point else values, dtype)


@np.errstate(all="ignore")
def cast(value, dtype):
    if isinstance(value, torch.Tensor) and value.dtype == dtype:
        return value
    values = to_numpy(value) if isinstance(value, torch.Tensor) else np.asarray(value)
    if values.dtype.kind not in "biu" and not dtype.is_floating_point:
        values = values.astype(np.float64)
        values = values if dtype == torch.bool else values.astype(np.int64)
    return _finish(values.astype(_compute_type(dtype)), dtype)


def _operand(value, dtype, wide):
    if wide and dtype.is_floating_point and np.ndim(value) == 0:
        dtype = torch.float64 if dtype == torch.float64 else torch.float32
    return to_numpy(cast(value, dtype)).astype(_compute_type(dtype))


def accepts(name, *operands):
    """Whether eager has the operation for these dtypes, and a scalar divisor is not zero."""
    if any(getattr(value, "dtype", torch.bool) not in ARITHMETIC for value in operands):
        return False
    if name in ("minimum", "maximum") and not all(map(torch.is_tensor, operands)):
        return False
    try:
        ones = [torch.ones_like(v) if torch.is_tensor(v) else v for v in operands]
        getattr(torch, name)(*ones)
    except (RuntimeError, TypeError):
        return False
    return True


@np.errstate(all="ignore")
def apply(name, *operands):
    dtype = torch.result_type(operands[0], operands[-1])
    if name in ("div", "sqrt", "reciprocal") and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    values = FUNCTIONS[name](*(_operand(v, dtype, name in KEEP_SCALARS_WIDE) for v in operands))
    return _finish(values, torch.bool if values.dtype == bool else dtype)


def where(condition, a, b):
    dtype = torch.result_type(a, b)
    return to_torch(
        np.where(to_numpy(condition), to_numpy(cast(a, dtype)), to_numpy(cast(b, dtype))), dtype
    )


def normal_cdf(values):
    if values.dtype == np.float64:
        return np.vectorize(math.erfc, otypes=[float])(-values / math.sqrt(2)) / 2
    with mpmath.workdps(25):
        exact = [str(mpmath.ncdf(float(value))) for value in np.nan_to_num(values).clip(-40, 40)]
    return np.array(exact, np.longdouble) * (values >= -40)


def ulps(result, exact, unit_of=None):
    """Each element's error, in last places of the exact value. Non-finite values must match."""
    limits = ml_dtypes.finfo(oracle.numpy_dtype(result.dtype))
    with np.errstate(all="ignore"):
        got = to_numpy(result).astype(exact.dtype)
        size = np.maximum(np.abs(exact if unit_of is None else unit_of), float(limits.tiny))
        error = np.abs(got - exact) / np.ldexp(float(limits.eps), np.frexp(size)[1] - 1)
        rounded = oracle.round_once(exact.astype(np.float64), result.dtype).astype(exact.dtype)
    same = (got == rounded) | (np.isnan(got) & np.isnan(exact))
    return np.where(same, 0, np.nan_to_num(error, nan=np.inf))
