"""The products and the embedding under autograd, autocast, `vmap`, compilers and CUDA graphs."""

import products
import pytest
import torch
import torch.nn.functional as F
import weights
from backends import needs_gpu
from oracle import assert_same_bits
from products import activations
from torch.testing import assert_close

import fusedops
from fusedops._ops.registry import OPS

IDS = torch.tensor([[2, 0], [1, 7], [2, 2]])
every_product = pytest.mark.parametrize("kind", ["linear", "experts", "experts_by_choice"])


def problem(kind, device, name="Q4_K", dtype=torch.float32):
    """Our function of x and the bias, the same on a dense weight, and those two."""
    stack = [3] * (kind != "linear")
    packed = weights.make(name, 32, 256, stack)
    dense, weight, ids = weights.dense(packed), products.on(device, packed), IDS.to(device)
    x = activations((3, 2, 256) if kind == "experts_by_choice" else (3, 256), dense, dtype)
    bias, dense = activations((*stack, 32), dense, dtype), dense.to(device, dtype)

    def ours(x, bias):
        return (
            fusedops.linear_experts(x, weight, ids, bias)
            if stack
            else fusedops.linear(x, weight, bias)
        )

    def theirs(x, bias):
        if not stack:
            return F.linear(x, dense, bias)
        rows = x.reshape(3, -1, 256, 1)
        return ((dense[ids % 3] @ rows)[..., 0] + bias[ids % 3]) * (ids < 3)[..., None]

    return ours, theirs, (x.to(device), bias.to(device))


def assert_alike(ours, theirs):
    for leaf, other in zip(*map(torch.utils._pytree.tree_leaves, (ours, theirs)), strict=True):
        assert_close(leaf, other, rtol=1e-4, atol=1e-5 * other.abs().max().item())


def gradients(function, args):
    sizes, args = [], [argument.detach().requires_grad_() for argument in args]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        result = function(*args)
    grad = torch.linspace(-1, 2, result.numel()).view_as(result).to(result)
    return (result, *torch.autograd.grad(result, args, grad)), sum(sizes)


@every_product
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gradients_need_no_saved_dense_weight(device, kind, compiled):
    ours, theirs, args = problem(kind, device)
    torch.compiler.reset()
    results, saved = gradients(torch.compile(ours, fullgraph=True) if compiled else ours, args)
    assert_alike(results, gradients(theirs, args)[0])
    assert saved < (1 if kind == "linear" else 3) * 32 * 256


@every_product
def test_forward_mode_and_second_derivatives(device, kind):
    ours, theirs, (x, bias) = problem(kind, device)
    for transform in (
        lambda f: torch.func.jvp(f, (x, bias), (x.flip(-1), bias + 1)),
        lambda f: torch.func.jvp(lambda offsets: f(x, offsets), (bias,), (bias + 1,)),
        lambda f: torch.func.grad(
            lambda a: torch.func.grad(lambda b: f(b, bias).square().sum())(a).sum()
        )(x),
    ):
        assert_alike(transform(ours), transform(theirs))


@every_product
def test_vmap(device, kind):
    ours, theirs, (x, bias) = problem(kind, device)
    xs, biases = torch.stack([x, -2 * x], 1), torch.stack([bias, bias + 1])
    ran = fusedops.explain(torch.vmap(ours, (1, None)), xs, bias)
    assert ran.kernels == fusedops.explain(ours, x, bias).kernels  # one call, not one per sample
    assert_alike(ran.result, torch.vmap(theirs, (1, None))(xs, bias))
    assert_alike(*(torch.vmap(function, (1, 0))(xs, biases) for function in (ours, theirs)))


@every_product
def test_autocast(device, kind):
    ours, _, (x, bias) = problem(kind, device)
    with torch.autocast(device, torch.bfloat16):
        results = ours(x, bias), torch.compile(ours, fullgraph=True, backend="aot_eager")(x, bias)
        assert torch.is_autocast_enabled(device)
    for result in results:
        assert_same_bits(result, ours(x.bfloat16(), bias.bfloat16()))


class Model(torch.nn.Module):
    def forward(self, ids, table, weight, stack):
        x = fusedops.linear(fusedops.embedding(ids, table, torch.bfloat16) / 64, weight) / 512
        return fusedops.linear_experts(x, stack, torch.stack([ids % 3, ids % 2], -1))


def model_inputs(device, tokens):
    packed = [
        weights.make("Q8_0", 16, 256),
        weights.make("awq", 256, 256),
        weights.make("nf4", 32, 256, [3]),
    ]
    return torch.arange(tokens, device=device), *(products.on(device, weight) for weight in packed)


def test_a_model_compiles_once_and_exports(device, tmp_path):
    torch.compiler.reset()
    compiled = torch.compile(Model(), fullgraph=True)
    inputs = model_inputs(device, 5)
    torch._dynamo.mark_dynamic(inputs[0], 0)
    assert_same_bits(compiled(*inputs), Model()(*inputs))
    shapes = torch.export.ShapesCollection()
    shapes[inputs[0]] = {0: torch.export.Dim("tokens")}
    torch.export.save(
        torch.export.export(Model(), inputs, dynamic_shapes=shapes), tmp_path / "m.pt2"
    )
    inputs = model_inputs(device, 9)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(compiled(*inputs), Model()(*inputs))
    assert_same_bits(torch.export.load(tmp_path / "m.pt2").module()(*inputs), Model()(*inputs))


def test_vmap_over_an_embedding(device):
    ids, table, *_ = model_inputs(device, 6)
    ran = fusedops.explain(
        torch.vmap(lambda row: fusedops.embedding(row, table), 1), ids.view(2, 3)
    )
    assert len(ran.kernels) == 1
    assert_same_bits(ran.result, table.dequantize()[ids.view(2, 3).T])


@pytest.mark.parametrize("name", ["linear", "linear_experts", "embedding"])
def test_opcheck(device, name):
    first, *rest = OPS[name].sample((8, 256), device)
    torch.library.opcheck(
        OPS[name].overloads.default, (first.requires_grad_(first.is_floating_point()), *rest)
    )


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@every_product
def test_a_cuda_graph(kind, dtype):
    ours, _, (x, bias) = problem(kind, "cuda", dtype=dtype)
    ours(x, bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ours(x, bias)
    x.neg_()
    graph.replay()
    assert_same_bits(result, ours(x, bias))


@needs_gpu
def test_eight_streams_share_a_weight():
    weight = products.on("cuda", weights.make("Q4_K", 512, 1024, [4]))
    xs = torch.randn(8, 40, 1024, device="cuda", dtype=torch.bfloat16)
    ids = torch.randint(4, (8, 40, 2), device="cuda")
    expected = [
        fusedops.linear_experts(x, weight, chosen) for x, chosen in zip(xs, ids, strict=True)
    ]
    torch.cuda.synchronize()
    results = []
    for at, stream in list(enumerate(torch.cuda.Stream() for _ in range(8))) * 10:
        with torch.cuda.stream(stream):
            results.append(fusedops.linear_experts(xs[at], weight, ids[at]))
    torch.cuda.synchronize()
    assert_same_bits(tuple(results), tuple(expected * 10))


@needs_gpu
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_result_of_more_than_2_to_the_31_elements(batch_invariant):
    size = 46341
    q = (torch.arange(size, device="cuda") % 7 + 1).to(torch.int8)[:, None].repeat(1, 32)
    weight = fusedops.PackedWeight.affine(q, 1.0, None, [1, 32])
    result = fusedops.linear(q.half(), weight, batch_invariant=batch_invariant)
    for row in (0, size // 2, size - 1):
        assert torch.equal(result[row], 32 * q[row, 0].half() * q[:, 0].half())
