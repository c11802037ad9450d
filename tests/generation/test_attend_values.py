import random

import pytest
import torch
from attention_oracle import as_ring, attention
from backends import CPU_KERNELS, TRITON, cpu_threads, move, needs_gpu
from oracle import assert_same_bits

import fusedops
from fusedops._triton_kernels.facts import variants
from fusedops._triton_kernels.facts.kernels.generation import Attend

TOLERANCES = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 6e-3}


def check(
    backend, lengths, room, heads=(4, 2), tokens=1, widths=(64, 64), dtype=torch.float16, **options
):
    generator = torch.Generator().manual_seed(room + tokens)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    q = normal(len(lengths), tokens, heads[0], widths[0]).transpose(1, 2)  # as models lay it out
    keys, values = (
        [normal(heads[1], length + tokens, width) for length in lengths] for width in widths
    )
    new = [torch.stack([row[:, -tokens:] for row in rows]) for rows in (keys, values)]
    rings = [
        torch.stack([as_ring(row[:, :-tokens], room) for row in rows]).to(backend.device)
        for rows in (keys, values)
    ]
    length = torch.tensor(lengths if len(lengths) > 1 else lengths[0])
    moved = {name: move(value, backend.device) for name, value in options.items()}
    ran = backend.explain("attend", q, *new, *rings, length, **moved)

    for ring, rows in zip(rings, (keys, values), strict=True):
        assert_same_bits(ring, torch.stack([as_ring(row, room) for row in rows]))
    mask = options.pop("mask", None)
    expected = torch.stack(
        [
            attention(
                q[at],
                keys[at][:, -room:],
                values[at][:, -room:],
                None if mask is None else mask[at, max(lengths[at] + tokens - room, 0) :],
                **options,
            )
            for at in range(len(lengths))
        ]
    )
    assert ran.result.dtype == dtype and ran.result.is_contiguous()
    errors = (ran.result.cpu() - expected).norm(dim=-1)
    assert (errors <= TOLERANCES[dtype] * expected.norm(dim=-1)).all()
    return ran


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("length", [0, 63, 64, 200])
def test_one_token(backend, dtype, length):
    check(backend, [length], 201, dtype=dtype)


@pytest.mark.parametrize("seed", range(12))
def test_random_settings(backend, seed):
    rng = random.Random(seed)
    group, key_heads, tokens = rng.choice([1, 3, 8, 20]), rng.choice([1, 2]), rng.choice([1, 2, 16])
    lengths = [rng.randrange(300) for _ in range(rng.choice([1, 2]))]
    torch.manual_seed(seed)
    options = {
        "mask": torch.rand(len(lengths), rng.randrange(200)) < 0.7,
        "sinks": torch.randn(group * key_heads).to(rng.choice([*TOLERANCES])),
        "scale": 0.3,
        "window": rng.choice([1, 7, 130]),
        "softcap": rng.choice([2.0, 50.0]),
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.5}
    widths = rng.choice([(64, 64), (80, 80), (128, 128), (192, 128), (8, 24)])
    room = rng.choice([tokens, 100, 320])
    check(backend, lengths, room, (group * key_heads, key_heads), tokens, widths, **options)


def test_more_tokens_than_a_tile_has(backend):
    check(backend, [5], 64, heads=(1, 1), tokens=40)


def test_parts_that_are_all_padding(backend):
    check(backend, [200, 200], 256, mask=torch.arange(150) >= torch.tensor([[140], [0]]))


@pytest.mark.parametrize("length", [3, 140])
def test_a_query_that_sees_nothing_gives_zeros(backend, length):
    ran = check(backend, [length], 256, mask=torch.zeros(1, 256, dtype=torch.bool))
    assert not ran.result.any()


@pytest.mark.parametrize(("given", "used"), [(-5, 0), (2**62, 2**30)])
def test_a_length_out_of_range_is_clamped(backend, given, used):
    torch.manual_seed(0)
    q, k, keys = (
        torch.randn(1, 2, 1, 64).half(),
        torch.randn(1, 1, 1, 64).half(),
        torch.randn(1, 1, 7, 64).half(),
    )
    results = []
    for length in (given, used):
        rings = [keys.clone().to(backend.device) for _ in range(2)]
        results.append((backend.run("attend", q, k, k, *rings, torch.tensor(length)), *rings))
    assert_same_bits(*results)


def test_inputs_of_any_layout(backend):
    torch.manual_seed(0)
    dense = [torch.randn(2, count, 3, 64).half() for count in (4, 2, 2)]
    dense += [torch.rand(2, 9) < 0.8, torch.randn(4)]
    strided = [torch.stack([tensor, tensor], -1)[..., 1] for tensor in dense]
    cache, results = torch.randn(2, 2, 12, 64).half(), []
    for *new, mask, sinks in (dense, strided):
        rings = [cache.clone().to(backend.device) for _ in range(2)]
        results.append((backend.run("attend", *new, *rings, torch.tensor(7), mask, sinks), *rings))
    assert_same_bits(*results)


@pytest.mark.parametrize("width", [20, 64])
def test_a_cache_with_gaps_takes_the_reference(device, width):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 1, width, device=device)
    cache = torch.randn(2, 1, 2, 30, width, device=device)
    keys, values = cache[:, :, :, :10]
    ran = fusedops.explain("attend", q, k, v, keys, values, torch.tensor(9, device=device))
    assert ran.path == "reference"
    assert_same_bits(cache[:, :, :, 9:10], torch.stack([k, v]))
    expected = attention(q[0].cpu(), keys[0].cpu(), values[0].cpu())
    torch.testing.assert_close(ran.result[0].cpu(), expected.float())


@needs_gpu
@pytest.mark.parametrize(
    "variant",
    [row for row in variants.PRECOMPILED if type(row) is Attend],
    ids=variants.name_of,
)
def test_every_variant_on_a_long_cache(variant):
    settings = {
        "heads": (16, 2),
        "widths": (variant.width,) * 2,
        "dtype": getattr(torch, variant.dtype),
    }
    first, second = (check(TRITON, [5000, 700], 5001, **settings) for _ in range(2))
    assert first.kernels == (("precompiled", variants.name_of(variant)),)
    assert_same_bits(first.result, second.result)


@needs_gpu
def test_a_cache_past_2_31_elements():
    q, k, v = torch.randn(3, 1, 9, 1, 128, device="cuda", dtype=torch.bfloat16)
    keys, values = torch.zeros(2, 1, 9, 2**21, 128, device="cuda", dtype=torch.bfloat16)
    result = fusedops.attend(
        q, k, v, keys, values, torch.tensor(2**21 - 1, device="cuda"), window=1
    )
    assert_same_bits((result, keys[:, :, -1:]), (v.transpose(1, 2), k))


@pytest.mark.parametrize("backend", CPU_KERNELS, ids=lambda backend: backend.path)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_cpu_threads_share_a_long_cache(backend, dtype):
    mask = torch.arange(2500) >= torch.tensor([[900], [0]])
    options = {"mask": mask, "sinks": torch.arange(14) / 4, "widths": (72, 37), "dtype": dtype}
    results = []
    for count in (1, 5):
        with cpu_threads(count):
            results.append(check(backend, [2500, 3], 2300, (14, 2), 2, **options).result)
    assert_same_bits(*results)
