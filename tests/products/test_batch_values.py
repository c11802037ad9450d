"""sm_90's product for many tokens, by the rules of docs/linear.md."""

import oracle
import products
import pytest
import torch
import weights
from backends import HAS_GPU, move, needs_gpu
from oracle import assert_same_bits
from products import (
    BATCHES,
    HALVES,
    activations,
    assert_accurate,
    check_linear,
    make,
    needs_batches,
)

import fusedops
from fusedops import PackedWeight
from fusedops._formats import samples
from fusedops._triton_kernels.facts.kernels.products import PRODUCTS, LinearBatch

pytestmark = needs_batches
every_format = pytest.mark.parametrize("name", products.BATCHED)


def linear(x, weight, *args, **options):
    return products.linear(BATCHES, x, weight, *args, fused="batch", **options)


def kernels_of(function, x, weight, *args, **options):
    x, *args = (move(argument, BATCHES.device) for argument in (x, *args))
    weight = products.on(BATCHES.device, weight)
    _, ran = products.forced(BATCHES, function, x, weight, *args, **options)
    return [name.partition("-")[0] for _, name in ran.kernels]


@every_format
def test_one_hot_rows_give_the_weights(name):
    weight = make(name, 19, 768 if HAS_GPU else 256)
    k = weight.shape[1]
    columns = torch.arange(k) * 37 % k
    for dtype in products.some_dtypes(BATCHES, name)[: len(HALVES)]:
        expected, x = weights.dense(weight, dtype).T[columns], torch.eye(k, dtype=dtype)[columns]
        for count in (64, 256) if HAS_GPU else (64,):
            for first in range(0, k if HAS_GPU else 1, count):
                rows = slice(first, first + count)
                products.assert_within_ulps(linear(x[rows], weight), expected[rows])


@needs_gpu
@every_format
def test_no_less_accurate_than_dense(name):
    weight = make(name, 300, 2688)
    for dtype in HALVES:
        for tokens in (33, 64, 65, 128, 129, 256):
            check_linear(BATCHES, weight, tokens, dtype, "batch", outliers=tokens % 2 == 0)


@needs_gpu
@pytest.mark.parametrize("qtype", sorted(set(weights.REAL_GGUF_TYPES) - products.UNFUSED))
def test_weights_that_llama_cpp_encoded(qtype):
    for dtype in HALVES:
        check_linear(BATCHES, weights.real_gguf(qtype), 100, dtype, "batch", outliers=True)


@needs_gpu
def test_the_formats_above_reach_every_kernel():
    listed = [each for each in PRODUCTS if type(each) is LinearBatch]
    ran = set()
    for name in products.BATCHED:
        weight = products.on("cuda", make(name, 1, 512))
        for x in (
            torch.ones(count, 512).to("cuda", dtype) for count in (64, 65, 129) for dtype in HALVES
        ):
            ran |= set(products.forced(BATCHES, fusedops.linear, x, weight)[1].kernels)
    around = {name for _, name in ran if not name.startswith("linearbatch")}
    assert around == {"arrange", "total-dtype=float16", "total-dtype=bfloat16"}
    products.assert_reached({kernel for kernel in ran if kernel[1] not in around}, listed)


@pytest.mark.parametrize(
    "name, k, tokens, options, expected",
    [
        ("Q4_0", 32, 32, {}, ["linear"]),
        ("Q4_0", 32, 33, {}, ["arrange", "linearbatch"]),
        ("Q8_0", 288, 17, {}, ["arrange", "linearbatch", "total"]),
        ("Q4_0", 32, 33, {"batch_invariant": True}, ["linear"]),
        ("Q8_0", 32, 257, {}, ["decode"]),
        ("Q4_0", 32, 513, {}, ["decode"]),
        ("int4_g_idx", 64, 17, {}, ["linear"]),
    ],
)
def test_which_calls_are_a_batch(name, k, tokens, options, expected):
    x = torch.ones(tokens, k, dtype=torch.float16)
    assert kernels_of(fusedops.linear, x, make(name, 16, k), **options) == expected


@needs_gpu
@pytest.mark.parametrize(
    "name, tokens, rows, otherwise",
    [
        ("Q6_K", 32, 2048, "linear"),
        ("Q4_K", 64, 512, "linear"),
        ("Q6_K", 64, 512, "decode"),
        ("Q4_K", 128, 2048, "decode"),
        ("Q4_K", 256, 6144, "decode"),
    ],
)
def test_a_small_weight_is_left_to_quicker_kernels(name, tokens, rows, otherwise):
    x = torch.ones(tokens, 4096, dtype=torch.bfloat16, device="cuda")
    for n, expected in [(rows, "linearbatch"), (rows * 7 // 8, otherwise)]:
        ran = fusedops.explain(fusedops.linear, x, samples.WEIGHTS[name]((n, 4096), "cuda"))
        assert ran.variant.partition("-")[0] == expected


@pytest.mark.parametrize("name", ["Q4_K", *["Q4_0", "nf4", "mxfp4", "gptq4", "int4"] * HAS_GPU])
def test_the_largest_bundles(name):
    """Their x comes in quarters of a step, through a ring that a second step goes round again."""
    weight = make(name, 300, 2816) if HAS_GPU else make(name, 19, 512)
    for tokens in (257, 512) if HAS_GPU else (130,):
        check_linear(BATCHES, weight, tokens, torch.bfloat16, "batch", outliers=True)


@pytest.mark.parametrize("name", ["Q8_0", "awq"])
def test_several_tiles_of_rows_and_bundles_of_tokens(name):
    check_linear(BATCHES, make(name, 131, 384), 130, torch.bfloat16, "batch", outliers=True)


@needs_gpu
@pytest.mark.parametrize("outlier", [False, True])
@pytest.mark.parametrize("k", [8192, 28672, 65536])
@pytest.mark.parametrize("dtype", HALVES, ids=oracle.name)
def test_a_long_sum_of_one_sign(dtype, k, outlier):
    """A tensor core cuts off its sums. So many rows give no other reason to split K."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randint(128, (36, k), dtype=torch.int8, generator=generator)
    x = torch.rand(40, k, generator=generator).to(dtype)
    x[:, 0] *= 60000 if outlier else 1
    weight = PackedWeight.affine(q.to("cuda").repeat(500, 1), 2.0**-12, None, [1, 128])
    assert_accurate(linear(x, weight)[:, -36:], x, q * 2.0**-12)


@pytest.mark.parametrize("tokens, kernel", [(16, "linear"), (17, "linearbatch")])
def test_experts_are_a_batch_above_eight_tokens_each(tokens, kernel):
    weight, ids = weights.make("Q4_0", 16, 32, stack=[2]), torch.arange(tokens)[:, None] % 2
    x = torch.ones(tokens, 32, dtype=torch.bfloat16)
    assert kernels_of(fusedops.linear_experts, x, weight, ids)[-1] == kernel


@pytest.mark.parametrize(
    "dtype, kernel", [(torch.float16, "linear"), (torch.bfloat16, "linearbatch")]
)
def test_experts_whose_sums_are_too_long_for_float16_are_no_batch(dtype, kernel):
    weight = weights.make("Q4_0", 16, 8192 + 32, stack=[1])
    x, ids = torch.ones(17, 8192 + 32, dtype=dtype), torch.zeros(17, 1, dtype=torch.int64)
    assert kernels_of(fusedops.linear_experts, x, weight, ids)[-1] == kernel


@needs_gpu
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "awq", "nf4"])
@pytest.mark.parametrize("n, tokens", [(1024, 64), (9216, 128), (17408, 256)])
def test_no_run_differs(name, n, tokens):
    weight = samples.WEIGHTS[name]((n, 4096), "cuda")
    dense = weight.dequantize().cpu()
    x = activations((tokens, 4096), dense, torch.bfloat16)
    first = linear(x, weight)
    assert_accurate(first, x, dense)
    x, first = x.cuda(), first.cuda()
    assert all(torch.equal(fusedops.linear(x, weight), first) for _ in range(200))


@pytest.mark.parametrize("k", [32, 96, 288])
def test_nothing_after_a_row_enters_its_sum(k):
    """What follows x and each row of the weight is NaN, and a code of 0 would overflow float16."""
    x = torch.full((40, k + 256), torch.nan, dtype=torch.float16)
    x[:, :k] = 2.0**-10
    block = torch.tensor([0, 0x64] + [1] * 32, dtype=torch.uint8)  # 1024 times 1
    data = torch.cat([block.repeat(5, k // 32), torch.full((5, 340), 0xFF, dtype=torch.uint8)], 1)
    q, zero = torch.full((5, k), 201, dtype=torch.uint8), torch.tensor([[200]], dtype=torch.uint8)
    for weight in (
        PackedWeight.gguf(data[:, :-340], "Q8_0"),
        PackedWeight.affine(q, torch.tensor([[1024.0]]), zero, [5, k]),
    ):
        assert linear(x[:, :k], weight).tolist() == [[k] * 5] * 40


def test_a_nan_stays_in_its_token():
    weight = make("Q4_0", 16, 64)
    x = activations((40, 64), weights.dense(weight), torch.bfloat16)
    clean = linear(x, weight)
    x[7, 9] = torch.nan
    result, others = linear(x, weight), torch.arange(40) != 7
    assert result[7].isnan().all()
    assert_same_bits(result[others], clean[others])


@pytest.mark.parametrize("k", [64, 512], ids=["whole", "in parts"])
def test_out_with_any_strides(k):
    weight = make("Q4_0", 24, k)
    dense = weights.dense(weight)
    x, bias = (activations(shape, dense, torch.bfloat16) for shape in [(35, k + 8), (48,)])
    around = torch.full((49, 36), 7, dtype=torch.bfloat16, device=BATCHES.device)
    out = around[1::2, :35].T
    linear(x[:, 8:], weight, bias[::2], out=out)
    assert_accurate(out.cpu(), x[:, 8:], dense, bias[::2])
    out.fill_(7)
    assert (around == 7).all()


@pytest.mark.parametrize("name", products.BATCHED if HAS_GPU else ["mxfp4"])
def test_experts_that_many_tokens_share(name):
    weight = weights.make(name, 32, 768 if HAS_GPU else 320, stack=[3])
    for dtype, tokens in zip(HALVES, (45, 150) if HAS_GPU else (45,), strict=False):
        ids = torch.tensor([[2, 0], [2, -1], [3, 2], [2, 2], [2, 2]]).repeat(tokens // 5, 1)
        products.check_experts(BATCHES, weight, ids, dtype, "batch", shares_rows=tokens == 45)


@needs_gpu
def test_a_cuda_graph():
    weight = make("Q4_K", 256, 1024)
    x = activations((50, 1024), weights.dense(weight), torch.bfloat16)
    expected, shared, x = linear(-x, weight), weight.to("cuda"), x.cuda()
    graph = torch.cuda.CUDAGraph()
    with BATCHES.forced(), torch.cuda.graph(graph):
        result = fusedops.linear(x, shared)
    x.neg_()
    graph.replay()
    assert_same_bits(result, expected)
