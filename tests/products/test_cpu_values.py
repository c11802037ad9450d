"""The CPU's integer dot products and its tiles of tokens, by the rules of docs/linear.md."""

import oracle
import pytest
import torch
import weights
from backends import CPU_KERNELS, cpu_threads
from oracle import assert_same_bits
from products import (
    DTYPES,
    HALVES,
    activations,
    assert_accurate,
    assert_within_ulps,
    check_experts,
    check_linear,
    linear,
    make,
)

import fusedops

pytestmark = pytest.mark.parametrize("backend", CPU_KERNELS, ids=lambda backend: backend.path)
halves = pytest.mark.parametrize("dtype", HALVES, ids=oracle.name)
PACKABLE = ["Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]


def packed(name, dense):
    weight = fusedops.pack(dense, name)
    return weight, weights.dense(weight)


@halves
@pytest.mark.parametrize("name", PACKABLE)
def test_a_token_counts_in_steps_where_that_does_no_harm(backend, name, dtype):
    """Row 0 reads only a value below its group's step. Among other rows, that is lost."""
    torch.manual_seed(0)
    dense = torch.randn(16, 256)
    dense[0] = torch.eye(256)[1]
    x = torch.randn(256).to(dtype)
    x[0], x[1] = 2, 2**-16
    weight, dense = packed(name, dense)
    assert not dense[0, 2:].any()
    among_others = linear(backend, x, weight, fused=True)
    assert_accurate(among_others, x, dense)
    assert (among_others[0] == 0) == (backend.path != "portable")
    assert_accurate(linear(backend, x, weight.narrow(0, 0, 1)), x, dense[:1])


@halves
@pytest.mark.parametrize("name", PACKABLE)
@pytest.mark.parametrize("dead", [slice(5, 6), slice(0, None, 2), slice(1, None)], ids=str)
def test_large_values_where_the_weights_are_zero(backend, name, dtype, dead):
    torch.manual_seed(0)
    dense = torch.randn(64, 512).abs() / 50  # so that the offsets too can be zero
    dense[:, dead] = 0
    weight, dense = packed(name, dense)
    for size in 4.0 ** torch.arange(8):
        x = torch.randn(512)
        x[dead] *= size
        x = x.clamp(-6e4, 6e4).to(dtype)
        assert_accurate(linear(backend, x, weight, fused=True), x, dense)


@pytest.mark.parametrize("name", weights.REAL_GGUF_TYPES)
def test_one_token_with_heavy_tails_and_empty_groups(backend, name):
    torch.manual_seed(0)
    weight = weights.real_gguf(name)
    dense = weights.dense(weight)
    x = torch.randn(4, 768) * torch.randn(4, 768).mul(2).exp()
    x[:, 32:80] = 0
    for dtype, size in [(torch.half, 1e-2), *((torch.bfloat16, 10.0**e) for e in (-30, -6, 0, 25))]:
        tokens = (x * size).to(dtype)
        assert_accurate(linear(backend, tokens, weight, fused=True), tokens, dense)


@halves
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0.0])
def test_a_value_that_no_step_fits(backend, dtype, value):
    x = torch.zeros(256, dtype=dtype).index_fill(0, torch.tensor(77), value)
    result = linear(backend, x, weights.real_gguf("Q4_K").narrow(1, 0, 256), fused=True)
    assert not (result.isfinite() if value else result).any()


@pytest.mark.parametrize("name", weights.MAKERS)
def test_many_tokens_give_the_weights_and_keep_their_bits(backend, name):
    weight = make(name, 101, 2304)
    columns = torch.arange(41) * 173 % weight.shape[1]
    for dtype in (torch.bfloat16, torch.float32):
        x = torch.nn.functional.one_hot(columns, weight.shape[1]).to(dtype)
        expected = weights.dense(weight, dtype).T[columns]
        is_normal = expected.abs() >= torch.finfo(dtype).tiny  # bfloat16 instructions drop others
        assert_within_ulps(linear(backend, x, weight, fused=True) * is_normal, expected * is_normal)
        with cpu_threads(1):
            x, bias, result = check_linear(backend, weight, 17, dtype, fused=True, outliers=True)
        with cpu_threads(3):
            assert_same_bits(linear(backend, x, weight, bias), result)


@pytest.mark.parametrize("name", ["int8", "F16", "int3", "gptq4", "awq"])
@pytest.mark.parametrize(
    ("tokens", "n", "k"), [(12, 1, 1), (33, 49, 255), (64, 1700, 136), (530, 13, 70)]
)
def test_many_tokens_of_any_size(backend, name, tokens, n, k):
    weight = make(name, n, k)
    for dtype in DTYPES:
        check_linear(backend, weight, tokens, dtype, fused=True if tokens <= 64 else None)


def test_a_nan_stays_in_its_token(backend):
    weight = make("Q8_0", 20, 96)
    x = activations((19, 96), weights.dense(weight), torch.bfloat16)
    x[17, 95] = torch.nan
    assert linear(backend, x, weight, fused=True).isnan().any(1).nonzero().tolist() == [[17]]


@pytest.mark.parametrize("dtype", DTYPES, ids=oracle.name)
def test_experts_with_one_token_a_few_and_many(backend, dtype):
    torch.manual_seed(0)
    counts = torch.tensor([70, 1, 3, 6, 0, 13, 600, 21])  # the first and last name no expert
    ids = torch.arange(-1, 7).repeat_interleave(counts)[torch.randperm(714)].view(-1, 2)
    check_experts(backend, fusedops.pack(torch.randn(6, 50, 256), "Q4_K"), ids, dtype, fused=True)
