"""The numerics of scale_mul and dequantize."""

import oracle
import pytest
import torch
from oracle import assert_same_bits, every_value, random_bits, random_values

import fusedops


def values_of(dtype):
    """Everything if the dtype has 8 or 16 bits, else a sample of its bit patterns."""
    if dtype == torch.bool or dtype.itemsize > 2:
        return random_bits((4096,), dtype)
    return every_value(dtype)


@pytest.mark.parametrize("out_dtype", oracle.FLOATS, ids=oracle.name)
@pytest.mark.parametrize("dtype", [torch.bool, *oracle.ZERO_POINTS], ids=oracle.name)
def test_scale_mul_over_every_value(backend, dtype, out_dtype):
    for scale in (1.0, -0.3):
        backend.check("scale_mul", values_of(dtype), scale, out_dtype)


@pytest.mark.parametrize("scale", [0.0, -0.0, 1e-42, 1e300, float("inf"), float("nan")])
def test_scale_mul_by_extreme_scales(backend, scale):
    backend.check("scale_mul", values_of(torch.float32), scale)
    backend.check("scale_mul", values_of(torch.float64), scale)


@pytest.mark.parametrize("out_dtype", oracle.FLOATS[:4], ids=oracle.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=oracle.name)
def test_results_round_once_at_every_tie(backend, dtype, out_dtype):
    steps = every_value(out_dtype).double()
    steps = steps[steps.isfinite()].sort().values
    ties = ((steps[1:] + steps[:-1]) / 2).to(dtype)
    if backend.path == "interpreter":
        ties = ties[:: max(1, len(ties) // 1024) | 1]
    beside = [ties.nextafter(torch.tensor(side, dtype=dtype)) for side in (-torch.inf, torch.inf)]
    x = torch.cat([ties, *beside, torch.tensor([65520, -65520, 65519.99, 464, 1e30], dtype=dtype)])
    backend.check("scale_mul", torch.cat([x, x[: -len(x) % 4]]), 1.0, out_dtype)


@pytest.mark.parametrize("out_dtype", oracle.FLOATS, ids=oracle.name)
@pytest.mark.parametrize("dtype", oracle.QUANTIZED, ids=oracle.name)
def test_dequantize_over_every_value(backend, dtype, out_dtype):
    q = values_of(dtype).reshape(-1, 64)
    scales, zeros = random_values((64,), torch.float32), random_bits((64,), torch.int8)
    backend.check("dequantize_per_tensor", q, scales[0], zeros[0], out_dtype)
    backend.check("dequantize_per_channel", q, scales, zeros, 1, out_dtype)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", oracle.ZERO_POINTS, ids=oracle.name)
def test_parameters_are_read_in_their_own_dtype(backend, dtype, axis):
    q = random_bits((256, 16) if axis == 0 else (16, 256), torch.int8)
    values = every_value(dtype) if dtype.itemsize == 1 else random_bits((256,), dtype)
    ordinary = random_values((256,), torch.float32)
    for out_dtype in (torch.float32, torch.float64):
        backend.check("dequantize_per_channel", q, ordinary, values, axis, out_dtype)
        backend.check("dequantize_per_tensor", q, ordinary[0], values[3 + axis], out_dtype)
        if dtype in oracle.SCALES:
            backend.check("dequantize_per_channel", q, values, None, axis, out_dtype)


def test_a_scalar_is_not_narrowed(backend):
    half = torch.tensor([0.5], dtype=torch.float16)
    assert backend.run("scale_mul", half, 1e5).item() == 49984
    assert backend.run("scale_mul_tensor", half, torch.tensor(1e5)).item() == 49984


def test_float8_corners(backend):
    q = torch.tensor([0x01, 0x7E, 0x7F, 0x80], dtype=torch.uint8).view(torch.float8_e4m3fn)
    expected = torch.tensor([2**-9, 448, torch.nan, -0.0])
    assert_same_bits(backend.run("dequantize_per_tensor", q, torch.tensor(1.0)), expected)


@pytest.mark.parametrize(("shape", "axis"), [((6, 10, 48), 2), ((64, 96), 0)])
def test_half_scales_reproduce_eager(backend, shape, axis):
    q, zeros = random_bits(shape, torch.int8), random_bits((shape[axis],), torch.int8, seed=1)
    scales = random_values((shape[axis],), torch.float16)
    eager = ((q.transpose(-1, axis).half() - zeros) * scales).transpose(-1, axis)
    ours = backend.run("dequantize_per_channel", q, scales, zeros, axis, torch.float16)
    assert_same_bits(ours, eager)


@pytest.mark.parametrize("dtype", [torch.bool, *oracle.CHAIN], ids=oracle.name)
def test_default_result_dtype(backend, dtype):
    x = random_values((8,), dtype)
    backend.check("scale_mul", x, 2.0)
    backend.check("scale_mul_tensor", x, random_values((8,), torch.float64))


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.float64], ids=oracle.name)
def test_numbers_and_host_scalars_serve_any_device(backend, out_dtype):
    q = every_value(torch.uint8)
    scale, zero = torch.tensor(0.1, dtype=torch.float64), torch.tensor(128)
    dequantized = oracle.dequantize_per_tensor(q, scale, zero, out_dtype)
    scaled = oracle.scale_mul(q, scale, out_dtype)
    q = q.to(backend.device)
    with backend.forced():
        assert_same_bits(fusedops.dequantize_per_tensor(q, 0.1, 128, out_dtype), dequantized)
        assert_same_bits(fusedops.dequantize_per_tensor(q, scale, zero, out_dtype), dequantized)
        assert_same_bits(fusedops.scale_mul(q, scale, out_dtype), scaled)
