"""The CPU kernels' own edges: runs shorter than a vector, gathered inputs, and shared maxima."""

import oracle
import pytest
import torch
from backends import CPU_KERNELS
from oracle import assert_same_bits, random_bits, random_values
from test_layouts import before_a_forbidden_page, in_wider_rows, plain, stepped
from test_quantize_dynamic import uneven

pytestmark = pytest.mark.parametrize("cpu", CPU_KERNELS, ids=str)


@pytest.mark.parametrize("arrange", [plain, stepped])
def test_every_short_run_across_tiles(cpu, arrange):
    x, q = uneven((2, 8269), torch.bfloat16), random_bits((2, 8269), torch.int8)
    for run in range(2, 67):
        counts = (2, -(-8269 // run))
        scales = arrange(random_values(counts, torch.float16, seed=run))
        zeros = arrange(random_bits(counts, torch.int8, seed=run))
        cpu.check("dequantize_per_block", q, scales, zeros, [1, run], torch.float32)
        cpu.check("quantize_per_block", x, scales, zeros, [1, run], torch.int16)
        cpu.check("quantize_dynamic", arrange(x), [1, run], torch.int8)


@pytest.mark.parametrize("count", [4097, 8192, 32769, 70001])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_one_scale_streams_to_the_last_element(cpu, dtype, count):
    x = before_a_forbidden_page(random_values((count,), dtype))
    scale = torch.tensor([0.37])
    cpu.check("quantize_per_block", x, scale, None, [count], torch.int8)
    expected = oracle.scale_mul(x, 0.37)
    for out in (stepped(torch.zeros_like(x)), before_a_forbidden_page(torch.zeros_like(x))):
        assert_same_bits(cpu.explain("scale_mul", x, 0.37, out=out).result, expected)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("step", [2, 3, 4])
def test_a_gather_stops_at_the_last_element(cpu, dtype, step):
    for count in (2, 15, 16, 17, 32, 33, 63, 64, 65, 128, 129, 256, 257, 4096, 4160):
        x = before_a_forbidden_page(random_bits((step * (count - 1) + 1,), dtype))[::step]
        cpu.check("cast_floordiv", x, [3], ["int64"])


@pytest.mark.parametrize(
    ("shape", "block", "arrange"),
    [
        ((300, 4200), (300, 1), plain),
        ((300, 4200), (290, 3), plain),
        ((40, 4000), (40, 1), plain),
        ((40, 9001), (40, 3), in_wider_rows),
        ((5, 50001), (5, 4100), plain),
        ((50000, 3), (50000, 1), plain),
        ((50000, 3), (20000, 2), in_wider_rows),
        ((4097, 40), (1500, 7), plain),
        ((4097, 40), (1, 40), in_wider_rows),
        ((2049, 100), (2049, 100), in_wider_rows),
    ],
)
def test_maxima_that_span_tiles_and_threads(cpu, shape, block, arrange):
    x = arrange(uneven(shape, torch.float32))
    expected = oracle.quantize_dynamic(x, block, torch.int8)
    out = torch.empty_like(expected[0]), stepped(torch.full_like(expected[1], torch.inf))
    assert_same_bits(cpu.run("quantize_dynamic", x, block, torch.int8), expected)
    assert_same_bits(
        cpu.explain("quantize_dynamic", x, block, torch.int8, out=out).result, expected
    )
