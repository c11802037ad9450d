"""The numerics of cast_floordiv."""

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_same_bits, every_value, random_bits, random_values
from strategies import chain_steps

INF, NAN = float("inf"), float("nan")


@pytest.mark.parametrize(
    ("dtype", "values", "divisors", "expected"),
    [
        (torch.int32, [-9, 9], [4], [-3, 2]),
        (torch.int32, [-9, 9], [-4], [2, -3]),
        (torch.int64, [-(2**63)], [-1], [-(2**63)]),
        (torch.int64, [-(2**63), 2**63 - 1, 0], [-(2**63)], [1, -1, 0]),
        (torch.int32, [-(2**31)], [-2], [2**30]),
        (torch.int8, [-128], [-1, 2], [-64]),
        (torch.int8, [100], [300], [2]),
        (torch.uint8, [254, 255], [-1], [0, 1]),
        (torch.float32, [INF, -INF, NAN, -1e-45, -0.0, 0.5], [2], [NAN, NAN, NAN, -1, -0.0, 0]),
        (torch.float32, [0.0, -0.0, -0.5, 1e-45], [-2], [-0.0, 0, 0, -1]),
        (torch.float16, [60000], [100000], [0]),
    ],
)
def test_known_quotients(backend, dtype, values, divisors, expected):
    x = torch.tensor(values, dtype=dtype)
    result = backend.run("cast_floordiv", x, divisors, [dtype] * len(divisors))
    assert_same_bits(result, torch.tensor(expected, dtype=dtype))


def test_every_cast_rounds(backend):
    steps = [torch.float16, torch.float32]
    assert backend.run("cast_floordiv", torch.tensor([2049.0]), [1, 1], steps).item() == 2048


def test_the_chain_workload_equals_eager(backend):
    x = every_value(torch.int8)
    result = backend.run("cast_floordiv", x, [1, 2], ["int16", "uint8"])
    assert_same_bits(result, ((x // 1).to(torch.int16) // 2).to(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=oracle.name)
def test_every_byte_over_every_divisor(backend, dtype):
    for divisor in range(1, 256):
        backend.check("cast_floordiv", every_value(dtype), [divisor], [dtype])


@pytest.mark.parametrize("dtype", oracle.CHAIN, ids=oracle.name)
def test_every_value_over_many_divisors(backend, dtype):
    divisors = [1, 3, 7, 64, 641, 32767, 2**31 - 1]
    if backend.path != "interpreter":
        divisors += [2, 5, 10, 127, 255, 257, 1000, 2**15, 2**24 + 1, 2**31, 2**40 + 3, 2**63 - 1]
    if dtype.itemsize <= 2:
        x = every_value(dtype)
    elif dtype.is_floating_point:  # quotients on both sides of where they stop being exact
        spread = 2.0 ** (torch.arange(2048) % 64).to(dtype)
        x = torch.cat([random_bits((2048,), dtype), random_values((2048,), dtype) * spread])
    else:
        limits = torch.iinfo(dtype)
        edges = torch.tensor([limits.min, limits.min + 1, limits.max, 0], dtype=dtype)
        x = torch.cat([edges, random_bits((4092,), dtype) >> (torch.arange(4092) % 30).to(dtype)])
    for divisor in divisors:
        if dtype.is_floating_point or divisor % 256**dtype.itemsize:
            backend.check("cast_floordiv", x, [divisor], [dtype])
            backend.check("cast_floordiv", x, [-divisor], [dtype])


@pytest.mark.parametrize("target", oracle.CHAIN, ids=oracle.name)
@pytest.mark.parametrize("dtype", oracle.CHAIN, ids=oracle.name)
def test_every_cast(backend, dtype, target):
    if dtype.itemsize <= (1 if backend.path == "interpreter" else 2):
        x = every_value(dtype)
    else:
        x = torch.cat([random_bits((512,), dtype), random_values((512,), dtype)])
    backend.check("cast_floordiv", x, [1], [target])


@given(data=st.data(), dtype=st.sampled_from(oracle.CHAIN))
def test_random_chains(backend, data, dtype):
    x = torch.cat([random_bits((256,), dtype), random_values((256,), dtype)])
    backend.check("cast_floordiv", x, *data.draw(chain_steps(dtype)))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32], ids=oracle.name)
def test_a_long_chain(backend, dtype):
    steps = [torch.int16, torch.float32, torch.int32] * 7
    backend.check("cast_floordiv", random_bits((512,), dtype), [-1] * 20 + [3], steps)
