"""The static quantize ops: ONNX's bits, ties, saturation and odd scales."""

import math

import numpy as np
import oracle
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator
from oracle import assert_same_bits, every_value, random_bits, random_values
from quantize_oracle import TARGETS

import fusedops

every_target = pytest.mark.parametrize("dtype", TARGETS, ids=oracle.name)


@np.errstate(all="ignore")
def onnx_quantize(x, scales, zero_points, **attributes):
    node = helper.make_node("QuantizeLinear", ["x", "scales", "zeros"], ["q"], **attributes)
    arrays = map(oracle.to_numpy, (x.float(), scales, zero_points))
    (q,) = ReferenceEvaluator(node).run(None, dict(zip(node.input, arrays, strict=True)))
    return oracle.to_torch(q, zero_points.dtype)


def zero_points_for(shape, dtype):
    """ONNX wants them to be zero for FP8."""
    return torch.zeros(shape).to(dtype) if dtype.is_floating_point else random_bits(shape, dtype)


@every_target
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16], ids=oracle.name)
def test_every_16_bit_input_equals_onnx(backend, source, dtype):
    x = every_value(source).expand(3, -1)
    scales, zeros = torch.tensor([1.0, 0.3, -0.0173]), zero_points_for((3,), dtype)
    q = backend.check("quantize_per_channel", x, scales, zeros, 0, dtype).result
    # The reference casts to int32 before it clamps, which is undefined for anything larger.
    defined = dtype.is_floating_point or ((x.float() / scales[:, None]).abs() < 2**30).numpy()
    assert_same_bits(q, onnx_quantize(x, scales, zeros, axis=0), defined)


@every_target
def test_tensors_and_blocks_equal_onnx(backend, dtype):
    x, scales = random_values((12, 200), torch.float32), random_values((12, 7), torch.float32) / 64
    zeros = zero_points_for((12, 7), dtype)
    q = backend.run("quantize_per_block", x, scales, zeros, [1, 32], dtype)
    assert_same_bits(q, onnx_quantize(x, scales, zeros, axis=1, block_size=32))
    q = backend.run("quantize_per_tensor", x, scales[0, 0], zeros[0, 0], dtype)
    assert_same_bits(q, onnx_quantize(x, scales[0, 0], zeros[0, 0]))


@pytest.mark.parametrize(
    ("values", "scale", "zero", "limits", "expected"),
    [
        ([0.5, 1.5, 2.5, -0.5, -1.5], 1.0, None, (), [0, 2, 2, 0, -2]),
        ([0.5, 1.5], 1.0, 1, (), [1, 3]),  # rounded before the zero point is added
        ([2.25], 0.3, None, (), [7]),  # times the reciprocal gives 8
        ([1e30, -1e30, math.inf, -math.inf, math.nan], 1e-3, 5, (), [127, -128, 127, -128, 5]),
        ([1.0, -1.0, 0.0], 0.0, 5, (), [127, -128, 5]),
        ([1.0, math.inf], math.inf, 5, (), [5, 5]),
        ([1.0], math.nan, 5, (), [5]),
        ([100.0, -100.0, 3.0, math.nan], 1.0, 9, (-8, 7), [7, -8, 7, 7]),
    ],
)
def test_corners(backend, values, scale, zero, limits, expected):
    x = torch.tensor(values)
    q = backend.run("quantize_per_tensor", x, scale, zero, torch.int8, *limits)
    assert q.tolist() == expected


@pytest.mark.parametrize("dtype", [torch.int16, *oracle.FLOAT8], ids=oracle.name)
def test_the_division_is_exact_at_ties_for_any_scale(backend, dtype):
    """Inputs within two units of the last place from each tie; scales from subnormal to huge."""
    if dtype.is_floating_point:
        steps = every_value(dtype).double().nan_to_num(0, 0, 0).unique()
        ties = torch.cat([(steps[1:] + steps[:-1]) / 2, steps])[:408]
    else:
        ties = random_bits((408,), dtype).double() + 0.5
    scales = random_bits((96,), torch.float32)
    scales[:8] = torch.tensor([0.0, -0.0, math.inf, -math.inf, 1e-45, 3.4e38, 2**-50, 2**50])
    scales[8:16] = (torch.arange(120, 128) << 23 | 0x7FFFFF).int().view(torch.float32)
    centres = (ties * scales[:, None]).float().view(torch.int32)
    x = torch.cat([centres + step for step in range(-2, 3)], 1).view(torch.float32)
    x = torch.cat([x, random_bits((96, 504), torch.float32), scales[:8].expand(96, 8)], 1)
    backend.check("quantize_per_channel", x, scales, None, 0, dtype)


@every_target
@pytest.mark.parametrize("zero_dtype", [torch.float16, torch.int64], ids=oracle.name)
def test_any_zero_point_is_harmless(backend, dtype, zero_dtype):
    zeros = random_bits((256,), zero_dtype)
    zeros[:128] = random_values((128,), torch.float32).to(zero_dtype)
    x = random_values((256, 16), torch.float32) * 8
    x[:, :3] = torch.tensor([math.inf, -math.inf, -0.0])
    backend.check("quantize_per_channel", x, torch.ones(256), zeros, 0, dtype)


@pytest.mark.parametrize("dtype", TARGETS[:4], ids=oracle.name)
def test_a_round_trip_stays_within_half_a_step(device, dtype):
    x, limits = torch.rand(64, 512, device=device) * 5 - 2, torch.iinfo(dtype)
    scales = (x.amax(1) - x.amin(1)) / (limits.max - limits.min - 1)
    zeros = (limits.min - x.amin(1) / scales).ceil().int()
    q = fusedops.quantize_per_channel(x, scales, zeros, 0, dtype)
    error = fusedops.dequantize_per_channel(q, scales, zeros, 0, torch.float64) - x
    assert (error.abs() <= scales[:, None] / 2 + x.abs() * 2**-24).all()


def test_the_result_requires_no_gradient(device):
    x = torch.ones(8, device=device, requires_grad=True)
    results = fusedops.quantize_dynamic(x, [8], torch.float8_e4m3fn)
    results += (fusedops.quantize_per_tensor(x, x[0], None, torch.float8_e4m3fn),)
    assert [result.requires_grad for result in results] == [False] * 3
