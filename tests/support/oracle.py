"""The numerics in NumPy and Python, sharing no code with the library. Tensors in, tensors out."""

import functools
import importlib
import math

import ml_dtypes
import numpy as np
import torch

INTEGERS = [torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32, torch.int64]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
FLOATS = [*FLOAT8, torch.float16, torch.bfloat16, torch.float32, torch.float64]
QUANTIZED = [*INTEGERS[:5], *FLOAT8, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
SCALES = [*FLOATS, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]
ZERO_POINTS = [*INTEGERS, torch.uint32, torch.uint64, *SCALES]
CHAIN = [*INTEGERS, *FLOATS]
SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def name(dtype):
    return str(dtype).removeprefix("torch.")


def numpy_dtype(dtype):
    return np.dtype(getattr(ml_dtypes, name(dtype), name(dtype)))


def bits(tensor):
    return tensor.detach().view(SAME_WIDTH[tensor.itemsize]).cpu().numpy()


def to_numpy(tensor):
    return bits(tensor).view(numpy_dtype(tensor.dtype))


def to_torch(array, dtype):
    array = np.array(array, dtype=numpy_dtype(dtype), order="C")
    return torch.from_numpy(array.view(numpy_dtype(SAME_WIDTH[dtype.itemsize]))).view(dtype)


def every_value(dtype):
    """All bit patterns of an 8- or 16-bit dtype."""
    return torch.arange(256**dtype.itemsize).to(SAME_WIDTH[dtype.itemsize]).view(dtype)


def random_bits(shape, dtype, seed=0):
    if dtype == torch.bool:
        return random_bits(shape, torch.int8, seed) > 0
    generator = torch.Generator().manual_seed(seed)
    words = torch.empty(shape, dtype=torch.int64).random_(-(2**63), None, generator=generator)
    return words.to(SAME_WIDTH[dtype.itemsize]).view(dtype)


def random_values(shape, dtype, seed=0):
    """Finite and of moderate size, so that using the wrong one shows."""
    if not dtype.is_floating_point:
        return random_bits(shape, dtype, seed)
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator, dtype=torch.float64) * 8
    return (values.abs() + 0.01 if dtype == torch.float8_e8m0fnu else values).to(dtype)


@functools.cache
@np.errstate(all="ignore")
def _midpoints(dtype):
    """Between the non-negative values, whose bit patterns count up from zero."""
    values = to_numpy(every_value(dtype)).astype(np.float64)
    values = values[: np.argmin(np.isfinite(values))]
    if dtype not in FLOAT8:  # the next pattern is infinity, and stands one step further
        values = np.append(values, 2 * values[-1] - values[-2])
    return (values[:-1] + values[1:]) / 2


def round_once(values, dtype):
    """Nearest, ties to even, by searching the dtype's values. FP8 saturates."""
    values = np.asarray(values)
    if dtype.itemsize > 2:
        return values.astype(numpy_dtype(dtype))
    size = np.abs(values.astype(np.float64))
    below = np.searchsorted(_midpoints(dtype), size, "left")
    above = np.searchsorted(_midpoints(dtype), size, "right")
    sign = 1 << (8 * dtype.itemsize - 1)
    pattern = np.where(np.isnan(size), sign - 1, np.where(below % 2 == 0, below, above))
    pattern = np.asarray(pattern + sign * np.signbit(values)).astype(f"u{dtype.itemsize}")
    return pattern.view(numpy_dtype(dtype))


@np.errstate(all="ignore")
def _affine(x, scale, zero, out_dtype):
    compute = np.float64 if x.dtype == np.float64 or out_dtype == torch.float64 else np.float32
    values = x.astype(compute) - np.asarray(zero).astype(compute)
    return to_torch(round_once(values * np.asarray(scale).astype(compute), out_dtype), out_dtype)


def scale_mul(x, scale, out_dtype=None):
    out_dtype = out_dtype or (x.dtype if x.dtype in FLOATS[2:] else torch.float32)
    scale = to_numpy(scale) if isinstance(scale, torch.Tensor) else float(scale)
    return _affine(to_numpy(x), scale, 0, out_dtype)


scale_mul_tensor = scale_mul


def _dequantize(q, scales, zero_points, out_dtype, spread):
    zeros = 0 if zero_points is None else spread(to_numpy(zero_points))
    return _affine(to_numpy(q), spread(to_numpy(scales)), zeros, out_dtype or torch.float32)


def dequantize_per_tensor(q, scale, zero_point=None, out_dtype=None):
    return _dequantize(q, scale, zero_point, out_dtype, lambda values: values.reshape(()))


def dequantize_per_channel(q, scales, zero_points, axis, out_dtype=None):
    channel = np.indices(q.shape, sparse=True)[axis]
    return _dequantize(q, scales, zero_points, out_dtype, lambda v: v.reshape(-1)[channel])


def dequantize_per_block(q, scales, zero_points, block_size, out_dtype=None):
    positions = np.indices(q.shape, sparse=True)
    blocks = tuple(at // block for at, block in zip(positions, block_size, strict=True))
    return _dequantize(q, scales, zero_points, out_dtype, lambda values: values[blocks])


def _wrap(integers, dtype):
    """Python integers, which never overflow, into the range of a dtype."""
    lowest = torch.iinfo(dtype).min
    return (integers - lowest) % 256**dtype.itemsize + lowest


def _floor_divide(values, divisor, dtype):
    if dtype.is_floating_point:  # NumPy runs Python's algorithm in the array's own precision
        compute = np.float64 if dtype == torch.float64 else np.float32
        return round_once(values.astype(compute) // np.int64(divisor).astype(compute), dtype)
    return _wrap(values.astype(object) // _wrap(divisor, dtype), dtype).astype(values.dtype)


@np.errstate(all="ignore")
def cast_floordiv_where_specified(x, divisors, dtypes):
    """The result, and a mask that is false where a float did not fit its integer cast."""
    values, dtype = to_numpy(x).reshape(-1), x.dtype
    specified = np.ones(values.shape, bool)
    for divisor, target in zip(divisors, dtypes, strict=True):
        target = getattr(torch, name(target))
        values = _floor_divide(values, divisor, dtype)
        if target.is_floating_point:  # as in eager, small floats are reached through float32
            values = values.astype(np.float64 if target == torch.float64 else np.float32)
            values = (
                values.astype(numpy_dtype(target))
                if target == dtype
                else round_once(values, target)
            )
        elif dtype.is_floating_point:
            values = values.astype(np.float64)
            limit = 2.0 ** (63 if target == torch.int64 else 31)
            fits = (values >= -limit) & (values < limit)
            specified &= fits
            values = np.where(fits, values, 0).astype(np.int64).astype(numpy_dtype(target))
        else:
            values = values.astype(numpy_dtype(target))
        dtype = target
    return to_torch(values.reshape(x.shape), dtype), specified.reshape(x.shape)


def cast_floordiv(x, divisors, dtypes):
    result, specified = cast_floordiv_where_specified(x, divisors, dtypes)
    assert specified.all()
    return result


def each(function, results):
    """Applied to a result, or to both if there are two."""
    return tuple(map(function, results)) if isinstance(results, tuple) else function(results)


@np.errstate(all="ignore")
def assert_same_bits(actual, expected, where=True):
    """Any NaN equals any NaN; zeros of different sign differ."""
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair, where)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    got, wanted = (to_numpy(tensor).astype(np.float64) for tensor in (actual, expected))
    wrong = (bits(actual) != bits(expected)) & ~(np.isnan(got) & np.isnan(wanted)) & where
    if wrong.any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{wrong.sum()} of {math.prod(actual.shape)} elements differ; "
            f"at {first} got {got[first]!r}, expected {wanted[first]!r}"
        )


def __getattr__(op):
    """So that every op's oracle is found here by its name."""
    module = "quantize_oracle" if op.startswith("quantize") else "packed_oracle"
    return getattr(importlib.import_module(module), op)
