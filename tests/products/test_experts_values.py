"""`linear_experts` against float64, and `embedding` against the oracle's rows."""

import oracle
import products
import pytest
import torch
import weights
from products import call, check_experts, fuses

import fusedops
from fusedops._formats.weight import constructor_of

every_format = pytest.mark.parametrize("name", weights.MAKERS)


def random_ids(shape, count):
    return torch.randint(count, shape, generator=torch.Generator().manual_seed(count))


@every_format
def test_experts_of_every_format(backend, name):
    weight = weights.make(name, 32, 256 if backend.path == "interpreter" else 768, stack=[3])
    for dtype in products.some_dtypes(backend, name):
        fused = fuses(backend, name, dtype)
        check_experts(backend, weight, torch.tensor([[2, 1]]), dtype, fused=True)
        if backend.path != "interpreter":
            # Without tensor cores, affine codes have a kernel for only two choices of each expert.
            is_fused_for_few = fused or constructor_of(weight) != "affine"
            check_experts(backend, weight, random_ids((5, 2), 3), dtype, is_fused_for_few)
            check_experts(backend, weight, random_ids((7, 2), 3), dtype, is_fused_for_few)
            check_experts(backend, weight, random_ids((20, 2), 3), dtype, fused, shares_rows=False)
            check_experts(backend, weight, random_ids((45, 2), 3), dtype, fused, shares_rows=False)


@pytest.mark.parametrize("tokens", [1, 3, 11])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=oracle.name)
def test_an_id_outside_the_stack_gives_zeros(backend, dtype, tokens):
    limits = torch.iinfo(dtype)
    stray = torch.tensor([1, -1, 2, limits.min, 0, limits.max, 1, limits.max // 2 + 2], dtype=dtype)
    ids = stray.repeat(tokens)[: 5 * tokens].view(5, tokens).T
    weight = weights.make("Q8_0", 16, 32, stack=[2])
    for shares_rows in (True, False):
        check_experts(backend, weight, ids, torch.bfloat16, True, shares_rows)


def test_many_experts_and_few_tokens(backend):
    weight = weights.make("mxfp4", 16, 64, stack=[40])
    check_experts(backend, weight, random_ids((2, 2, 2), 40), torch.float16, fused=True)


def test_tokens_that_share_an_expert_are_sorted_first(backend):
    if not backend.runs_triton:
        pytest.skip("a CPU sorts them inside its kernel")
    weight = products.on(backend.device, weights.make("Q8_0", 16, 32, stack=[2]))
    x = torch.ones(4, 32, dtype=torch.bfloat16, device=backend.device)
    with backend.forced():
        ran = fusedops.explain(fusedops.linear_experts, x, weight, x[:, :2].long())
    assert products.kernels_in(ran) == ["route", "linear"]
    assert ran.variant == ran.kernels[-1][1]


def test_an_expert_that_is_not_chosen_is_not_used(backend):
    scales = torch.tensor([torch.nan, 1.0]).view(2, 1, 1)
    weight = fusedops.PackedWeight.affine(
        torch.ones(2, 4, 32, dtype=torch.int8), scales, None, [4, 32]
    )
    ids = torch.tensor([[1, 5], [1, 1]])
    result = call(backend, fusedops.linear_experts, torch.ones(2, 32).half(), weight, ids)
    assert result[..., 0].tolist() == [[32, 0], [32, 32]]


def test_more_choices_than_a_grid_has_rows(backend):
    products.skip_in_interpreter(backend)
    weight = weights.make("Q4_0", 8, 32, stack=[16])
    check_experts(backend, weight, random_ids((8192 + 3, 8), 16), torch.bfloat16, fused=True)


@pytest.mark.parametrize("experts, tokens, k", [(0, 2, 32), (2, 0, 32), (2, 3, 0)])
def test_empty_experts(backend, experts, tokens, k):
    q = torch.ones(experts, 4, k, dtype=torch.int8)
    weight = fusedops.PackedWeight.affine(q, 1.0, None, [4, 32])
    ids, bias = torch.ones(tokens, 2, dtype=torch.int64), torch.ones(experts, 4)
    result = call(backend, fusedops.linear_experts, torch.ones(tokens, k), weight, ids, bias)
    assert torch.equal(result, torch.full((tokens, 2, 4), float(experts > 0)))


def look_up(backend, ids, weight, *args, **options):
    with backend.forced():
        moved = products.move(ids, backend.device), products.on(backend.device, weight)
        ran = fusedops.explain(fusedops.embedding, *moved, *args, **options)
    return ran.result.cpu(), ran


@every_format
def test_embedding_gives_the_bits_of_dequantize(backend, name):
    weight = weights.make(name, 40, 256 if backend.path == "interpreter" else 2304)
    ids = torch.tensor([[39, 0, 17], [17, 33, 8]]).T
    for dtype in products.some_dtypes(backend, name):
        result, ran = look_up(backend, ids if dtype.itemsize == 2 else ids.int(), weight, dtype)
        oracle.assert_same_bits(result, weights.dense(weight, dtype)[ids])
        if backend.path != "reference":
            assert [path for path, _ in ran.kernels] == [
                backend.path.replace("auto", "precompiled")
            ]


@pytest.mark.parametrize(
    "name, k", [("nf4", 33), ("nf4", 36), ("int3", 45), ("int8", 7), ("Q8_0", 32)]
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn, torch.half], ids=oracle.name)
def test_embedding_of_any_width_into_any_layout(backend, name, k, dtype):
    weight, ids = weights.make(name, 5, k), torch.tensor([4, 1, 1])
    expected = weights.dense(weight, dtype).view(oracle.SAME_WIDTH[dtype.itemsize])[ids].view(dtype)
    for out in (torch.empty(3, k + 1, dtype=dtype)[:, :k], torch.empty(k, 3, dtype=dtype).T):
        result, _ = look_up(backend, ids, weight, out=products.move(out, backend.device))
        oracle.assert_same_bits(result, expected)
    oracle.assert_same_bits(look_up(backend, ids[0], weight, dtype)[0], expected[0])


@pytest.mark.parametrize("name", ["Q4_K", "nf4", "awq", "int8"])
@pytest.mark.parametrize("stray", [-1, 8, 2**32 + 1, -(2**63)])
def test_an_id_outside_the_embedding(backend, name, stray):
    weight, ids = weights.make(name, 8, 256), torch.tensor([3, stray])
    if backend.device == "cpu" and not backend.runs_triton:
        out = torch.zeros(2, 256)
        with pytest.raises(
            RuntimeError, match=f"ids has the value {stray}, but the weight has 8 rows"
        ):
            look_up(backend, ids, weight, out=out)
        assert not out.any()
    else:
        result, _ = look_up(backend, ids, weight)
        oracle.assert_same_bits(result[0], weights.dense(weight)[3])
        assert result[1].isnan().all()


@pytest.mark.parametrize("name", ["Q4_K", "nf4", "mxfp4", "int8"])
def test_the_references_decode_only_what_they_use(name, monkeypatch):
    def counted(weight, *args):
        decoded.append(weight.shape.numel())
        return dequantize(weight, *args)

    decoded, dequantize = [], fusedops.PackedWeight.dequantize
    monkeypatch.setattr(fusedops.PackedWeight, "dequantize", counted)
    stack, table = weights.make(name, 8, 256, stack=[40]), weights.make(name, 40, 256)
    ids = torch.tensor([[3, 39]])
    with fusedops.force_path("reference"):
        fusedops.linear_experts(torch.ones(1, 256), stack, ids)
        fusedops.embedding(ids, table)
    assert decoded == [2 * 8 * 256, 2 * 256]
