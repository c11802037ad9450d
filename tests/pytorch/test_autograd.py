"""Gradients, vmap and autocast."""

import itertools

import oracle
import pytest
import torch
from oracle import assert_same_bits, random_bits, random_values
from registered import OPS
from torch.autograd import gradcheck, gradgradcheck

import fusedops
from fusedops._ops.registry import ELEMENTWISE_OPS

F64 = torch.float64
Q = random_bits((5, 7), torch.int8) // 16

# A function of q and some float tensors, and their shapes.
DIFFERENTIABLE = {
    "scale_mul": (lambda q, x: fusedops.scale_mul(x.T, -0.3), [(3, 4)]),
    "scale_mul_tensor": (lambda q, x, s: fusedops.scale_mul_tensor(x, s), [(3, 4), (4,)]),
    "both_broadcast": (lambda q, x, s: fusedops.scale_mul_tensor(x, s), [(3, 1), (2, 1, 4)]),
    "per_tensor": (lambda q, s, z: fusedops.dequantize_per_tensor(q, s, z, F64), [(), (1, 1, 1)]),
    "per_channel": (
        lambda q, s, z: fusedops.dequantize_per_channel(q, s, z, -1, F64),
        [(7, 1), (7,)],
    ),
    "no_zero_points": (lambda q, s: fusedops.dequantize_per_channel(q, s, None, 0, F64), [(5,)]),
    "per_block": (
        lambda q, s, z: fusedops.dequantize_per_block(q, s, z, [2, 3], F64),
        [(3, 3)] * 2,
    ),
    "one_block": (
        lambda q, s, z: fusedops.dequantize_per_block(q, s, z, [1, 2**62], F64),
        [(5, 1)] * 2,
    ),
}


def problem(name, device):
    function, shapes = DIFFERENTIABLE[name]
    q = Q.to(device)
    inputs = [random_values(shape, F64, seed).to(device) for seed, shape in enumerate(shapes)]
    return (lambda *tensors: function(q, *tensors)), [t.requires_grad_() for t in inputs]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradcheck(device, name):
    function, inputs = problem(name, device)
    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs)
    for frozen in range(len(inputs) if len(inputs) > 1 else 0):
        assert gradcheck(function, [t.detach() if i == frozen else t for i, t in enumerate(inputs)])


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.slow
def test_gradcheck_compiled(device, name):
    function, inputs = problem(name, device)
    torch.compiler.reset()
    with torch._functorch.config.patch(donated_buffer=False):  # gradcheck runs backward repeatedly
        assert gradcheck(
            torch.compile(lambda *t: function(*t).sin(), fullgraph=True), inputs, atol=1e-4
        )


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_function_transforms(device, name):
    function, inputs = problem(name, device)
    expected = torch.autograd.functional.jacobian(function, tuple(inputs))
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        jacobians = transform(function, argnums=tuple(range(len(inputs))))(*inputs)
        torch.testing.assert_close(jacobians, expected)


def test_narrow_gradients_are_summed_in_float32(device):
    q = torch.ones(2, 4099, dtype=torch.int8, device=device)
    scales = torch.ones(2, dtype=torch.float32, device=device, requires_grad=True)
    zeros = torch.zeros(2, dtype=torch.float16, device=device, requires_grad=True)
    fusedops.dequantize_per_channel(q, scales, zeros, 0, torch.bfloat16).sum().backward()
    assert (scales.grad.tolist(), zeros.grad.tolist()) == ([4099] * 2, [-4100] * 2)


def test_a_host_scalar_gets_its_gradient_on_the_host(device):
    scale = torch.tensor(0.5, requires_grad=True)
    fusedops.dequantize_per_tensor(Q.to(device), scale).sum().backward()
    assert (scale.grad.device.type, scale.grad.item()) == ("cpu", Q.sum().item())


def test_x_is_kept_only_for_the_gradient_of_the_scale(device):
    x, scale = torch.ones(1024, device=device, requires_grad=True), torch.ones(1, device=device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fusedops.scale_mul_tensor(x, scale)
    assert sum(tensor.untyped_storage().nbytes() for tensor in saved) == 8


def test_no_graph_where_none_is_due(device):
    x = torch.ones(4, device=device, requires_grad=True)
    assert not fusedops.cast_floordiv(x, [2], ["float32"]).requires_grad
    with torch.no_grad():
        assert not fusedops.scale_mul(x, 2.0).requires_grad
    with pytest.raises(RuntimeError, match="scale_mul: out= does not support gradients"):
        fusedops.scale_mul(x, 2.0, out=torch.zeros(4, device=device))


@pytest.mark.parametrize("name", ELEMENTWISE_OPS)
def test_vmap_is_one_call(device, name):
    samples = [OPS[name].sample((6, 40), device) for _ in range(3)]
    tensors = [isinstance(value, torch.Tensor) for value in samples[0]]
    for dims in itertools.product(*([None, -1] if is_tensor else [None] for is_tensor in tensors)):
        if -1 not in dims:
            continue
        rows = [
            [
                value if dim else fixed
                for value, fixed, dim in zip(sample, samples[0], dims, strict=True)
            ]
            for sample in samples
        ]
        args = [
            torch.stack(column, -1) if dim else column[0]
            for column, dim in zip(zip(*rows, strict=True), dims, strict=True)
        ]
        ran = fusedops.explain(torch.vmap(getattr(fusedops, name), in_dims=dims), *args)
        assert len(ran.kernels) == 1
        assert_same_bits(ran.result, torch.stack([getattr(oracle, name)(*row) for row in rows]))


def test_vmap_nests_and_checks_one_sample(device):
    q, scales = random_bits((2, 3, 5, 7), torch.int8), random_values((3, 5), torch.float32)
    inner = torch.vmap(lambda q, s: fusedops.dequantize_per_channel(q, s, s, 0))
    result = torch.vmap(inner, in_dims=(0, None))(q.to(device), scales.to(device))
    assert_same_bits(result, (q - scales[..., None]) * scales[..., None])
    with pytest.raises(RuntimeError, match=r"scales has 3 elements, but q has 5 along axis 0"):
        inner(q[0].to(device), scales[:, :3].to(device))


@pytest.mark.parametrize("name", OPS)
def test_autocast_changes_nothing(device, name):
    args = OPS[name].sample((6, 40), device)
    with torch.autocast(device):
        assert_same_bits(getattr(fusedops, name)(*args), getattr(oracle, name)(*args))


def test_meta_tensors_have_gradients():
    scales = torch.ones(5, device="meta", requires_grad=True)
    fusedops.dequantize_per_channel(Q.to("meta"), scales, None, 0).sum().backward()
    assert (scales.grad.shape, scales.grad.is_meta) == ((5,), True)
