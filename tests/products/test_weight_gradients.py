"""Backward through experts, and what a weight's own tensors get."""

import products
import pytest
import torch
import weights
from torch.utils._python_dispatch import TorchDispatchMode

import fusedops


class Decoded(TorchDispatchMode):
    """The number of matrices in each stack that is dequantized."""

    def __init__(self):
        super().__init__()
        self.counts = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.name() == "fusedops::dequantize_weight":
            self.counts.append(len(result))
        return result


@pytest.mark.parametrize("name", weights.MAKERS)
def test_backward_decodes_only_the_chosen_experts(device, name):
    packed, ids = weights.make(name, 32, 256, (5,)), torch.tensor([[3, 1]])
    x = torch.randn(1, 256, device=device, requires_grad=True)
    y = fusedops.linear_experts(x, packed.to(device), ids.to(device))
    with Decoded() as decoded:
        y.sum().backward()
    assert decoded.counts == [2]
    expected = weights.dense(packed)[ids[0]].double().sum((0, 1))
    assert (x.grad[0].cpu() - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("autocasts", [False, True])
def test_backward_decodes_an_expert_of_many_tokens_once(monkeypatch, device, autocasts):
    packed, ids = weights.make("Q4_K", 32, 256, (5,)), torch.tensor([[3, 1]] * 40)
    x = torch.randn(40, 256, device=device, requires_grad=True)
    y = fusedops.linear_experts(x, packed.to(device), ids.to(device))
    decoded = products.count_decoded(monkeypatch)
    with torch.autocast(device, enabled=autocasts):
        y.sum().backward()
    assert decoded == [2]
    expected = weights.dense(packed)[ids[0]].double().sum((0, 1)).expand(40, -1)
    assert (x.grad.cpu() - expected).norm() <= (1e-2 if autocasts else 1e-5) * expected.norm()


@pytest.mark.parametrize("shape", [(2,), (1, 2), (2, 1, 1)])
def test_each_chosen_expert_has_its_global_scale(shape):
    stack, scales = weights.make("nvfp4", 16, 64, (2,)), torch.tensor([1.0, 3.0])
    weight = fusedops.PackedWeight.nvfp4(stack.packed, stack.scales, scales.view(shape))
    x = torch.randn(2, 64, requires_grad=True)
    fusedops.linear_experts(x, weight, torch.tensor([[1], [1]])).sum().backward()
    torch.testing.assert_close(x.grad[0], weight.dequantize()[1].sum(0))


def test_a_large_stack_is_decoded_in_pieces():
    data = torch.empty(128, 1536, 2048 // 32 * 18, dtype=torch.uint8, device="meta")
    x, ids = torch.empty(1024, 2048, device="meta"), torch.empty(1024, 8, device="meta").long()
    y = fusedops.linear_experts(x.requires_grad_(), fusedops.PackedWeight.gguf(data, "Q4_0"), ids)
    with Decoded() as decoded:
        y.sum().backward()
    assert 1 < max(decoded.counts) <= 128 // 6


def test_a_nan_gradient_stays_with_its_experts_bias(device):
    weight = weights.make("Q8_0", 32, 64, (2,)).to(device)
    bias, x = (
        torch.zeros(2, 32, device=device, requires_grad=True),
        torch.ones(3, 64, device=device),
    )
    y = fusedops.linear_experts(x, weight, torch.tensor([[0], [1], [7]], device=device), bias)
    y.backward(torch.tensor([torch.nan, 1.0, 5.0], device=device).view(3, 1, 1).expand_as(y))
    assert bias.grad[0].isnan().all() and bias.grad[1].eq(1).all()


@pytest.mark.parametrize("name", ["int8", "gptq4", "awq", "nf4", "int4", "mlx4"])
def test_a_scale_that_requires_a_gradient_raises(name):
    def trained(weight):
        for tensor in weight.tensors.values():
            tensor.requires_grad_(tensor.dtype in (torch.float16, torch.float32, torch.bfloat16))
        return weight

    matrix, stack = (trained(weights.make(name, 32, 256, shape)) for shape in [(), (2,)])
    x, ids = torch.randn(1, 256, requires_grad=True), torch.tensor([[1]])
    for result in (
        fusedops.linear(x, matrix),
        fusedops.linear_group(x, [matrix, matrix])[1],
        fusedops.linear_experts(x, stack, ids),
        fusedops.embedding(ids, matrix),
        matrix.dequantize(),
    ):
        with pytest.raises(RuntimeError, match=r"a packed weight has no gradient, but .* requires"):
            (result.sum() + x.sum()).backward()
