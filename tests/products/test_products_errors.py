"""C++ and Python refuse the same calls with the same words, before anything is written."""

import re

import products
import pytest
import torch
import weights
from backends import DEVICES, needs_gpu

import fusedops
from fusedops import embedding, linear, linear_experts

X, IDS = torch.ones(2, 64, dtype=torch.float16), torch.zeros(2, 3, dtype=torch.int64)
WEIGHT, STACK = weights.make("Q4_0", 8, 64), weights.make("Q4_0", 8, 64, [4])
CASES = [
    (linear, (X[:1, :32], WEIGHT), "x has shape [1, 32], but the weight needs [..., 64]"),
    (linear, (X[:, :32], WEIGHT), "x has shape [2, 32], but the weight needs [..., 64]"),
    (linear, (X[0, 0], WEIGHT), "x has shape [], but the weight needs [..., 64]"),
    (linear, (X.double(), WEIGHT), "x is float64, but must be one of float16, bfloat16, float32"),
    (linear, (X, STACK), "weight has shape [4, 8, 64], but must be [N, K]"),
    (linear, (X, WEIGHT, torch.ones(8)), "bias is float32, but x is float16"),
    (linear, (X, WEIGHT, X[:1, :8]), "bias has shape [1, 8], but the weight needs [8]"),
    (linear, (X, WEIGHT), "out has shape [5], but the result has shape [2, 8]"),
    (linear_experts, (X, WEIGHT, IDS), "weight has shape [8, 64], but must be [E, N, K]"),
    (
        linear_experts,
        (X, STACK, IDS.short()),
        "expert_ids is int16, but must be one of int32, int64",
    ),
    (
        linear_experts,
        (X, STACK, IDS.T),
        "expert_ids has shape [3, 2], but x (shape [2, 64]) needs [2], or",
    ),
    (linear_experts, (X, STACK, IDS[0, 0]), "expert_ids has shape [], but x"),
    (linear_experts, (X, STACK, IDS, X[0, :8]), "bias has shape [8], but the weight needs [4, 8]"),
    (embedding, (IDS.float(), WEIGHT), "ids is float32, but must be one of int32, int64"),
    (embedding, (IDS, STACK), "weight has shape [4, 8, 64], but must be [N, K]"),
    (embedding, (IDS, WEIGHT, torch.int8), "out_dtype is int8, but must be one of"),
]


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
@pytest.mark.parametrize("function, args, message", CASES, ids=[case[2] for case in CASES])
def test_a_bad_call(device, function, args, message):
    args = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), args)
    out = torch.zeros(5, dtype=torch.float16, device=device)
    with pytest.raises(RuntimeError, match=re.escape(f"{function.__name__}: {message}")):
        function(*args, out=out)
    assert device == "meta" or not out.any()


def test_a_weight_that_is_not_packed():
    with pytest.raises(TypeError, match="linear: weight is a Tensor, but must be a PackedWeight"):
        fusedops.linear(X, X)


def test_out_may_not_be_x_or_need_a_gradient(device):
    weight, x = products.on(device, weights.make("Q4_0", 64, 64)), X.to(device).clone()
    with pytest.raises(RuntimeError, match="out overlaps x"):
        linear(x, weight, out=x)
    with pytest.raises(RuntimeError, match="out= does not support gradients"):
        linear(x.clone().requires_grad_(), weight, out=x)


@needs_gpu
def test_mixed_devices():
    for function, args, message in [
        (linear, (X, WEIGHT.to("cuda")), "x is on cpu, but data is on cuda:0"),
        (linear, (X.cuda(), WEIGHT), "x is on cuda:0, but data is on cpu"),
        (linear, (X.cuda(), WEIGHT.to("cuda"), X[0, :8]), "bias is on cpu"),
        (linear_experts, (X.cuda(), STACK.to("cuda"), IDS), "expert_ids is on cpu"),
        (embedding, (IDS[0, 0], WEIGHT.to("cuda")), "ids is on cpu"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            function(*args)
