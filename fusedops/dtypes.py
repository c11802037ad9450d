"""The dtypes that the ops accept, and the one rule for rounding to them."""

from __future__ import annotations

import torch

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
WIDE_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SMALL_INTEGERS = (torch.uint8, torch.int8, torch.uint16, torch.int16)
INTEGERS = (*SMALL_INTEGERS, torch.uint32, torch.int32, torch.uint64, torch.int64)

SCALES = (*FLOAT8, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu, *WIDE_FLOATS)
ZERO_POINTS = (*INTEGERS, *SCALES)
REAL = (torch.bool, *ZERO_POINTS)
QUANTIZED = (*SMALL_INTEGERS, torch.int32, *FLOAT8)
TARGETS = (*SMALL_INTEGERS, *FLOAT8)  # of quantize
SYMMETRIC_TARGETS = (torch.int8, *FLOAT8)
RESULTS = (*FLOAT8, *WIDE_FLOATS)
CHAIN = (*SMALL_INTEGERS, torch.int32, torch.int64, *RESULTS)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compute_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def round_once(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round float32 or float64 values to nearest even. FP8 saturates."""
    if values.dtype == torch.float64 and dtype.itemsize < 4:
        # Eager goes through float32 and so rounds twice. Rounding to odd first undoes the harm.
        nearest = values.float()
        truncated = nearest.view(torch.int32) - (nearest.abs().double() > values.abs()).int()
        values = (truncated | (nearest.double() != values).int()).view(torch.float32)
    if dtype in FLOAT8:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype)
