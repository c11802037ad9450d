"""Past 32-bit indices."""

import oracle
import pytest
import torch
from backends import TRITON
from oracle import assert_same_bits, random_bits, random_values
from registered import OPS, layouts_of

import fusedops

# One at a time: each takes up to 7 GB.
pytestmark = pytest.mark.xdist_group("large")

COUNT = 2**31 + 5
PERIOD = 1021  # a prime, so that an index which wrapped reads another value


def repeating(pattern, count, device):
    return pattern.to(device).repeat(count // len(pattern) + 1)[:count]


def places(count):
    """Around both ends and every 2^28, which is where the work may be cut."""
    centres = torch.arange(0, count + 1, 2**28)[:, None]
    return (centres + torch.arange(-5000, 5000)).flatten().clamp(0, count - 1)


def test_a_long_vector(device):
    q, at = repeating(random_bits((PERIOD,), torch.int8), COUNT, device), places(COUNT)
    some = q[at].cpu()

    result = fusedops.cast_floordiv(q, [3], ["int8"])[at]
    assert_same_bits(result, oracle.cast_floordiv(some, [3], ["int8"]))

    result = fusedops.scale_mul(q, 0.3, torch.float16)[at]
    assert_same_bits(result, oracle.scale_mul(some, 0.3, torch.float16))

    factor = torch.tensor([0.3], dtype=torch.float16)
    result = fusedops.fuse(lambda q, factor: q * factor)(q, factor.to(device))[at]
    assert_same_bits(result, oracle.scale_mul(some, factor, torch.float16))

    scales = random_values((COUNT // 1000 + 1,), torch.float32)
    result = fusedops.dequantize_per_block(q, scales.to(device), None, [1000], torch.float16)[at]
    assert_same_bits(result, oracle.scale_mul(some, scales[at // 1000], torch.float16))


@pytest.mark.parametrize("block", [128, COUNT])
def test_quantizing_a_long_vector(device, block):
    x, at = repeating(random_values((PERIOD,), torch.bfloat16), COUNT, device), places(COUNT)
    x[-1] = 1000  # the largest value lies past 2^31
    q, scales = fusedops.quantize_dynamic(x, [block], torch.int8)
    neighbours = (at[:, None] // 128 * 128 + torch.arange(128)).clamp(max=COUNT - 1)
    largest = x[neighbours].abs().amax(1).cpu() if block == 128 else torch.full(at.shape, 1000)
    assert_same_bits(scales[at // block], largest.float() / 127)
    expected = oracle.quantize_per_channel(x[at], scales[at // block], None, 0, torch.int8)
    assert_same_bits(q[at], expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_matrix(device, axis):
    shape = (65539, 32771)
    count = shape[0] * shape[1]
    q, at = repeating(random_bits((PERIOD,), torch.int8), count, device), places(count)
    at = torch.cat([at, torch.arange(count - 100, count)])
    scales = random_values((shape[axis],), torch.float32)
    result = fusedops.dequantize_per_channel(
        q.view(shape), scales.to(device), None, axis, torch.float16
    )
    channels = at // shape[1] if axis == 0 else at % shape[1]
    expected = oracle.scale_mul(q[at].cpu(), scales[channels], torch.float16)
    assert_same_bits(result.view(-1)[at], expected)


@pytest.mark.parametrize("block", [(1, 16), (2, 64), (5, 1), (3, 5)])
def test_rows_that_lie_far_apart(block):
    """Few elements, so that the interpreter can check how the GPU launcher cuts the work."""
    stride = 2**30 + 16
    memory = torch.empty(4 * stride + 64, dtype=torch.int8, device=TRITON.device)
    q = memory.as_strided((5, 64), (stride, 1)).copy_(random_bits((5, 64), torch.int8))
    counts = [-(-size // step) for size, step in zip(q.shape, block, strict=True)]
    scales, zeros = random_values(counts, torch.float32), random_bits(counts, torch.int8)
    ran = TRITON.check("dequantize_per_block", q, scales, zeros, block)
    assert len(ran.kernels) > 1

    memory = torch.empty(2 * stride + 64, dtype=torch.float16, device=TRITON.device)
    x = memory.as_strided((3, 64), (stride, 1)).copy_(random_values((3, 64), torch.float16))
    assert len(TRITON.check("quantize_dynamic", x, block, torch.int8).kernels) > 1


def test_a_long_packed_row(device):
    blocks, pattern = COUNT // 256 + 1, random_bits((PERIOD * 144,), torch.uint8)
    result = fusedops.dequantize_gguf(repeating(pattern, blocks * 144, device), "Q4_K", torch.half)
    at = places(blocks * 256)
    expected = oracle.dequantize_gguf(pattern, "Q4_K", torch.half)[at % (PERIOD * 256)]
    assert_same_bits(result[at], expected)


@pytest.mark.parametrize("name", ["dequantize_nvfp4", "dequantize_packed"])
def test_a_large_packed_matrix(device, name):
    """Rows repeat with a prime period, so that an index which wrapped reads another."""
    packed, scales, *rest = OPS[name].sample((PERIOD, 2048), "cpu")[:-1]
    rest[0] = None  # the global scale or the zero points
    expected = getattr(oracle, name)(packed, scales, *rest, torch.half)
    rows = COUNT // 2048 + 3
    tall = (part.to(device).repeat(rows // PERIOD + 1, 1)[:rows] for part in (packed, scales))
    at = torch.arange(-1100, 1100) % rows
    assert_same_bits(getattr(fusedops, name)(*tall, *rest, torch.half)[at], expected[at % PERIOD])


@pytest.mark.parametrize(
    ("shape", "layouts"), [((5, 1, 64), ["rows", "rows"]), ((1, 5, 64), ["general"])]
)
def test_packed_codes_that_lie_far_apart(shape, layouts):
    """A stack is cut into launches; a single matrix needs 64-bit offsets."""
    stride = 2**30 + 16
    memory = torch.empty(4 * stride + 64, dtype=torch.uint8, device=TRITON.device)
    packed = memory.as_strided(shape, (stride, stride, 1)).copy_(random_bits(shape, torch.uint8))
    ran = TRITON.check("dequantize_mxfp4", packed, random_bits((*shape[:2], 4), torch.uint8))
    assert layouts_of(ran).split() == layouts
