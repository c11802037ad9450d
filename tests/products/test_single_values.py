"""A GPU's product for one token, and what it does before and after it in a replay."""

import products
import pytest
import torch
import torch.nn.functional as F
import weights
from backends import HAS_GPU, TRITON, move, needs_gpu
from oracle import assert_same_bits
from products import HALVES, activations, check_linear, make

import fusedops
from fusedops import PackedWeight
from fusedops._ops.product import group_arguments
from fusedops._triton_kernels.facts.kernels.products import PRODUCTS, LinearSingle

TANH_GELU = {"linear": 1.5957691216057308, "cubic": 0.07135481627260025}


def step(x, *packed, ids=None, **neighbours):
    members = [(*products.on(TRITON.device, weight)._arguments, None) for weight in packed]
    x, ids = move(x, TRITON.device), move(ids, TRITON.device)
    neighbours = {name: move(value, TRITON.device) for name, value in neighbours.items()}
    with TRITON.forced():
        ran = fusedops.explain(
            torch.ops._fusedops.linear_step, *group_arguments(x, ids, members), **neighbours
        )
    assert ran.variant.startswith("linearsingle-")
    return [result.cpu() for result in ran.result[: len(packed)]]


def identity(size, rows=None):
    """So that the product shows its input."""
    codes = torch.eye(size, dtype=torch.int8)[rows or slice(None)].contiguous()
    return PackedWeight.affine(codes, 1.0, None, [*codes.shape])


def assert_rounds_alike(result, expected):
    """A last bit of float32 may tip a rounding now and then."""
    torch.testing.assert_close(
        result, expected, rtol=2.1 * torch.finfo(result.dtype).eps, atol=1e-5
    )
    assert ((result - expected).abs() > 1e-6).float().mean() < 0.02


@pytest.mark.parametrize("name", products.BATCHED)
def test_no_less_accurate_than_dense(name):
    weight = make(name, 19, 3 * 8 * 256 + 384 if HAS_GPU else 640)
    for dtype in products.some_dtypes(TRITON, name)[: len(HALVES)]:
        check_linear(TRITON, weight, 1, dtype, fused=True, outliers=True)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "awq"])
def test_each_stage_is_used_again(name):
    weight = make(name, 3, 5 * 8 * 256 + 256)
    check_linear(TRITON, weight, 1, torch.bfloat16, fused=True)


@needs_gpu
def test_the_formats_above_reach_every_kernel():
    ran = set()
    for name in products.BATCHED:
        for dtype in HALVES:
            x, weight = torch.ones(256, dtype=dtype, device="cuda"), make(name, 1, 256).to("cuda")
            ran |= set(fusedops.explain(fusedops.linear, x, weight).kernels)
    products.assert_reached(ran, [each for each in PRODUCTS if type(each) is LinearSingle])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("added, rounds_first", [(0, True), (0, False), (1, False)])
def test_a_norm(dtype, added, rounds_first):
    torch.manual_seed(0)
    size, rows = 4096 + 288, slice(None, None, 1 if HAS_GPU else 70)
    x, weight = (3 * torch.randn(1, size)).to(dtype), torch.randn(size).to(dtype)
    normalized = x.float() * (x.float().square().mean() + 0.5).rsqrt()
    normalized = normalized.to(dtype) if rounds_first else normalized
    expected = (normalized * (weight.float() + added)).to(dtype)[:, rows]
    settings = {"weight": weight, "epsilon": 0.5, "added": added, "rounds_first": rounds_first}
    assert_rounds_alike(step(x, identity(size, rows), **settings)[0], expected)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "activation, factors",
    [
        (F.silu, {"linear": 1}),
        (lambda x: F.gelu(x.float(), approximate="tanh").to(x.dtype), TANH_GELU),
    ],
)
def test_a_gate(dtype, activation, factors):
    torch.manual_seed(0)
    x, up = (2 * torch.randn(2, 1, 288)).to(dtype)
    x[0, :4] = torch.tensor([0, -200, 200, -6e4])
    assert_rounds_alike(step(x, identity(288), up=up, **factors)[0], activation(x) * up)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "awq"])
def test_a_residual_is_added_after_rounding(name):
    weight = make(name, 35, 512)
    dense = weights.dense(weight)
    x = activations((1, 1, 512), dense, torch.bfloat16)
    (plain,) = step(x, weight)
    residual = plain.roll(1)
    assert_same_bits(step(x, weight, residual=residual)[0], plain + residual)


def test_each_expert_gets_its_row_of_the_gate():
    stack, ids = weights.make("Q4_K", 16, 256, stack=[16]), torch.tensor([[3, 16, 0]])
    x, up = (torch.randint(-2, 3, (1, 3, 512)) * 64).bfloat16().chunk(2, -1)  # exact either way
    (result,) = step(x, stack, ids=ids, up=up, linear=1)
    assert_same_bits(result, step(x.relu() * up, stack, ids=ids)[0])


def test_weights_of_two_formats_share_a_norm():
    packed = [make("Q4_K", 16, 512), make("Q6_K", 24, 512), make("Q4_K", 8, 512)]
    x, weight = torch.randn(2, 512).sign().bfloat16()
    results = step(4 * x, *packed, weight=weight, rounds_first=True)
    assert_same_bits(torch.cat(results), torch.cat(step(x * weight, *packed)))


@pytest.mark.parametrize(
    "tokens, neighbours, message",
    [
        (2, {"up": (2, 256)}, "no kernel takes"),
        (1, {"up": (1, 128)}, r"up needs the shape of x, \[1, 256\]"),
        (1, {"weight": (128,)}, r"the norm's weight has shape \[128\], but needs \[256\]"),
        (1, {"residual": (1, 8)}, r"residual has shape \[1, 8\], but needs \[1, 16\]"),
    ],
)
def test_neighbours_that_do_not_fit(tokens, neighbours, message):
    tensors = {name: torch.ones(shape).bfloat16() for name, shape in neighbours.items()}
    with pytest.raises(RuntimeError, match=message):
        step(torch.ones(tokens, 256).bfloat16(), make("Q4_K", 16, 256), **tensors)
