"""The quantize ops in NumPy. test_quantize_values.py holds this to ONNX's reference."""

import numpy as np
import oracle
import torch

TARGETS = [*oracle.INTEGERS[:4], *oracle.FLOAT8]
SYMMETRIC_TARGETS = [torch.int8, *oracle.FLOAT8]
INPUTS = oracle.FLOATS[2:]


def _limits(dtype, quant_min, quant_max):
    whole = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return (
        whole.min if quant_min is None else quant_min,
        whole.max if quant_max is None else quant_max,
    )


@np.errstate(all="ignore")
def _quantize(x, scales, zero_points, spread, dtype, quant_min=None, quant_max=None):
    def floats(tensor):
        return oracle.to_numpy(tensor).astype(np.float32)

    quotient = floats(x) / spread(floats(scales))
    zeros = np.float32(0) if zero_points is None else spread(floats(zero_points))
    zeros, limits = np.nan_to_num(zeros).clip(-(2**20), 2**20), _limits(dtype, quant_min, quant_max)
    if dtype.is_floating_point:
        values = np.where(zeros == 0, quotient, quotient + zeros)
        return oracle.to_torch(oracle.round_once(values.clip(*limits), dtype), dtype)
    values = np.rint(np.nan_to_num(quotient)).astype(np.float64) + np.rint(zeros)
    return oracle.to_torch(values.clip(*limits), dtype)


def quantize_per_tensor(x, scale, zero_point, *target):
    return _quantize(x, scale, zero_point, lambda values: values.reshape(()), *target)


def quantize_per_channel(x, scales, zero_points, axis, *target):
    channel = np.indices(x.shape, sparse=True)[axis]
    return _quantize(x, scales, zero_points, lambda v: v.reshape(-1)[channel], *target)


def _block_of_each(shape, block_size):
    return tuple(at // block for at, block in zip(np.indices(shape), block_size, strict=True))


def quantize_per_block(x, scales, zero_points, block_size, *target):
    blocks = _block_of_each(x.shape, block_size)
    return _quantize(x, scales, zero_points, lambda values: values[blocks], *target)


@np.errstate(all="ignore")
def quantize_dynamic(x, block_size, dtype, quant_min=None, quant_max=None):
    counts = [-(-size // block) for size, block in zip(x.shape, block_size, strict=True)]
    largest, sizes = np.zeros(counts, np.float32), np.abs(oracle.to_numpy(x).astype(np.float32))
    np.maximum.at(largest, _block_of_each(x.shape, block_size), sizes)
    scales = largest / np.float32(_limits(dtype, quant_min, quant_max)[1])
    scales = oracle.to_torch(np.where(scales == 0, 1, scales), torch.float32)
    return quantize_per_block(x, scales, None, block_size, dtype, quant_min, quant_max), scales
