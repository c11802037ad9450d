"""Experts without tensor cores: the kernel for few tokens, and the reference for more."""

import products
import pytest
import torch
import weights
from backends import HAS_GPU, TRITON, needs_gpu
from oracle import assert_same_bits
from products import DTYPES, assert_within_ulps, call, check_experts
from torch.utils._pytree import tree_map

import fusedops
from fusedops._formats.checking import Stored
from fusedops._formats.products import Chosen, by_expert

IDS = torch.tensor([[2, 0], [7, 2]])


def kernels_of(weight, ids, dtype=torch.float32):
    x = torch.ones(len(ids), weight.shape[-1], dtype=dtype, device=TRITON.device)
    moved = products.on(TRITON.device, weight), ids.to(TRITON.device)
    return products.kernels_in(products.forced(TRITON, fusedops.linear_experts, x, *moved)[1])


@pytest.mark.parametrize("name", weights.MAKERS)
def test_one_hot_rows_give_the_weights_of_every_format(name):
    n, k = (72, 768) if HAS_GPU else (8, 256)
    weight, columns = weights.make(name, n, k, stack=[3]), torch.tensor([k - 1, 77, 130])
    ids = torch.tensor([[2], [1], [0]])
    result = call(TRITON, fusedops.linear_experts, torch.eye(k)[columns], weight, ids, fused=True)
    assert_within_ulps(result[:, 0], weights.dense(weight)[ids[:, 0], :, columns])


@pytest.mark.parametrize(
    "name, n, k",
    [
        ("Q4_K", 9, 512),
        ("Q8_0", 9, 288),
        ("nf4", 9, 264),  # its blocks run on from row to row, and into the next matrix
        ("int3", 9, 45),
        ("int8", 9, 263),
        ("gptq4", 72, 128),
        ("awq", 72, 128),
        ("awq", 8, 256),
    ],
)
@pytest.mark.parametrize("shares_rows", [True, False])
def test_the_last_rows_and_columns(name, n, k, shares_rows):
    weight = weights.make(name, n, k, stack=[4])
    check_experts(TRITON, weight, IDS, torch.float32, True, shares_rows)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_with_codes_that_have_gaps(dtype):
    def spread(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    for name in ("Q8_0", "F16"):
        weight = tree_map(spread, weights.make(name, 9, 96, stack=[4]))
        assert kernels_of(weight, IDS, dtype) == ["linearscalar"]
        check_experts(TRITON, weight, IDS.int(), dtype, fused=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("has_zeros", [True, False])
def test_awq_is_read_by_whole_words(dtype, has_zeros):
    """In groups of 8 and with 40 columns, which no tensor core takes."""
    torch.manual_seed(0)
    words = torch.randint(-(2**31), 2**31, (4, 45, 9), dtype=torch.int32)
    zeros = words[:, 40:].contiguous() if has_zeros else None
    scales = torch.rand(4, 5, 72).half()
    weight = fusedops.PackedWeight.awq(words[:, :40].contiguous(), scales, zeros, 8)
    check_experts(TRITON, weight, torch.randint(-1, 5, (16, 2)), dtype, fused=True)

    with_gaps = torch.stack([scales, scales], -1)[..., 0]  # so that elements are read one by one
    weight = fusedops.PackedWeight.awq(weight.qweight, with_gaps, zeros, 8)
    check_experts(TRITON, weight, IDS, dtype, fused=True)
    check_experts(TRITON, weight, torch.randint(4, (16, 2)), dtype, fused=False)


def test_an_infinity_stays_out_of_other_results():
    """Threads past a row's end read its last values again, and an unknown id reads matrix 0."""
    scales = torch.tensor([torch.nan, 1.0]).view(2, 1, 1)
    codes = torch.ones(2, 4, 9, dtype=torch.int8)
    weight = fusedops.PackedWeight.affine(codes, scales, None, [4, 9])
    x = torch.tensor([[1.0] * 8 + [torch.inf]])
    result = call(TRITON, fusedops.linear_experts, x, weight, torch.tensor([[1, 2]]), fused=True)
    assert result.tolist() == [[[torch.inf] * 4, [0] * 4]]


def test_into_any_layout():
    weight, x = weights.make("Q8_0", 9, 64, stack=[3]), torch.randn(2, 64)
    expected = call(TRITON, fusedops.linear_experts, x, weight, IDS, fused=True)
    out = torch.zeros(9, 2, 2, device=TRITON.device).permute(1, 2, 0)
    assert_same_bits(call(TRITON, fusedops.linear_experts, x, weight, IDS, out=out), expected)


@pytest.mark.parametrize("name, most", [("Q8_0", 16), ("awq", 16), ("int8", 4)])
def test_the_reference_takes_over_where_tokens_share_experts(name, most):
    weight, ids = weights.make(name, 8, 128, stack=[2]), torch.arange(most + 1)[:, None] % 2
    assert kernels_of(weight, ids[:most]) == ["linearscalar"]
    assert "linearscalar" not in kernels_of(weight, ids)


@pytest.mark.parametrize("name", ["Q4_K", "nf4", "awq"])
@pytest.mark.parametrize("at_once", [1, 3, 100])
def test_the_reference_decodes_each_chosen_expert_once(monkeypatch, backend, name, at_once):
    if backend.path != "reference":
        pytest.skip("it runs the reference")

    decoded = products.count_decoded(monkeypatch)
    monkeypatch.setattr("fusedops._formats.products._AT_ONCE", at_once * 8 * 256 * 4)
    counts = torch.tensor([2, 90, 0, 30, 28, 9, 8, 0, 1, 6])
    ids = torch.arange(10).repeat_interleave(counts).view(2, -1).T
    check_experts(backend, weights.make(name, 8, 256, stack=[10]), ids, torch.float32, False)
    assert decoded == {1: [1] * 8, 3: [1, 3, 3, 1], 100: [1, 4, 3]}[at_once]


@pytest.mark.parametrize("seed", range(8))
def test_both_ways_to_bundle_give_the_same_sums(device, seed):
    """Small whole numbers, so that the order of a sum does not matter."""
    torch.manual_seed(seed)
    codes = torch.randint(-8, 8, (6, 5, 32), dtype=torch.int8, device=device)
    weight = fusedops.PackedWeight.affine(codes, 1.0, None, [5, 32])
    matrices = Chosen(Stored(*weight._arguments), torch.float32, is_transposed=True)
    ids = (torch.rand(1 + 5 * seed, 3, device=device) ** seed * 8).long() - 1
    x = torch.randint(-8, 8, (len(ids), 32), device=device).float()
    expected = torch.einsum("tk,tsnk->tsn", x, codes[ids % 6].float()) * (ids % 6 == ids)[..., None]
    for stack in (matrices, codes.float().mT):  # only a packed one waits for the ids
        assert torch.equal(by_expert(x, stack, ids), expected)
        assert torch.equal(by_expert(x[:, None].expand(-1, 3, -1), stack, ids), expected)


@needs_gpu
def test_a_cuda_graph_of_the_reference_follows_the_ids():
    stack = weights.make("Q8_0", 16, 64, stack=[3])
    weight, dense = products.on("cuda", stack), weights.dense(stack)
    x, ids = torch.randn(40, 64, device="cuda"), torch.zeros(40, 2, dtype=torch.int64).cuda()
    assert "linearscalar" not in kernels_of(stack, ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fusedops.linear_experts(x, weight, ids)
    ids.random_(3)
    graph.replay()
    products.assert_accurate(result.cpu(), x.cpu()[:, None].expand(40, 2, 64), dense[ids.cpu()])
