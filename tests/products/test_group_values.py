"""Products of one input. Each is held to the rules of `linear`, and their launches are counted."""

import pytest
import torch
import weights
from backends import TRITON, move
from oracle import assert_same_bits
from products import (
    BATCHES,
    FUSED,
    activations,
    assert_accurate,
    kernels_in,
    make,
    needs_batches,
    on,
    some_dtypes,
)
from registered import outs_for

import fusedops
from fusedops._ops.registry import OPS


def check_group(backend, group, tokens, dtype=torch.bfloat16, ids=None):
    """Gives the names of the kernels."""
    dense = [*map(weights.dense, group)]
    x = activations(
        (tokens, dense[0].shape[-1]), max(dense, key=lambda matrix: matrix.std()), dtype
    )
    biases = [
        None if at == 1 else activations(matrix.shape[:-1], matrix, dtype)
        for at, matrix in enumerate(dense)
    ]
    with backend.forced():
        ran = fusedops.explain(
            fusedops.linear_group,
            move(x, backend.device),
            [on(backend.device, weight) for weight in group],
            [move(bias, backend.device) for bias in biases],
            expert_ids=move(ids, backend.device),
        )
    for result, matrix, bias in zip(ran.result, dense, biases, strict=True):
        if ids is None:
            is_fused = ran.variant.startswith("linear") and ran.path != "reference"
            assert_accurate(result.cpu(), x, matrix, bias, None if is_fused else backend.device)
        else:
            rows = x[:, None].expand(*ids.shape, -1)
            assert_accurate(result.cpu(), rows, matrix[ids], None if bias is None else bias[ids])
    return kernels_in(ran)


@pytest.mark.parametrize(
    "name",
    # The interpreter takes seconds for each, so CI has every fourth.
    [pytest.param(name, marks=pytest.mark.slow if at % 4 else ()) for at, name in enumerate(FUSED)],
)
def test_one_launch_for_each_format(name):
    for dtype in some_dtypes(TRITON, name)[:2]:
        group = [make(name, rows, 256) for rows in (136, 40, 8)]
        assert check_group(TRITON, group, 2, dtype) == ["linear"]


@pytest.mark.parametrize("tokens", [1, 16, 40])
def test_mixed_formats(backend, tokens):
    group = [make(name, rows, 512) for name, rows in (("Q4_K", 48), ("Q6_K", 24), ("Q4_K", 17))]
    kernels = check_group(backend, group, tokens)
    if backend.runs_triton and tokens <= 16:
        assert kernels == ["linearsingle" if tokens == 1 else "linear"] * 2


def test_a_weight_without_a_kernel(backend):
    check_group(backend, [make("Q8_0", 16, 64), make("F16", 24, 64)], 3)


@needs_batches
def test_a_batch_takes_its_own_kernel():
    kernels = check_group(BATCHES, [make("Q4_K", rows, 256) for rows in (32, 16)], 70)
    assert kernels.count("linearbatch") == 2


@pytest.mark.parametrize(("tokens", "launches"), [(1, ["linearsingle"]), (9, ["route", "linear"])])
def test_experts(backend, tokens, launches):
    ids = torch.randint(3, (tokens, 2), generator=torch.Generator().manual_seed(0))
    group = [weights.make("Q4_K", rows, 256, (3,)) for rows in (40, 24)]
    kernels = check_group(backend, group, tokens, ids=ids)
    assert not backend.runs_triton or kernels == launches


def test_gradients_autocast_and_vmap_are_those_of_linear(device):
    group = [on(device, make("Q8_0", rows, 64)) for rows in (16, 8)]
    x = torch.randn(5, 3, 64, device=device, requires_grad=True)
    bias = torch.randn(8, device=device, requires_grad=True)

    def together(x):
        return torch.cat(fusedops.linear_group(x, group, [None, bias]), -1)

    def apart(x):
        return torch.cat([fusedops.linear(x, group[0]), fusedops.linear(x, group[1], bias)], -1)

    found = []
    for function in (together, apart):
        gradients = torch.autograd.grad(function(x).square().sum(), [x, bias])
        tangent = torch.func.jvp(function, (x,), (x,))[1]
        with torch.no_grad(), torch.autocast(device, torch.bfloat16):
            found.append((*gradients, tangent, function(x), torch.vmap(function)(x)))
    torch.testing.assert_close(*found)


def test_opcheck_and_out(device):
    op = OPS["linear_group"]
    args = op.sample((8, 256), device)
    results = op.overloads.default(*args)
    outs = outs_for(op, results)
    torch.library.opcheck(op.overloads.default, args)
    torch.library.opcheck(op.overloads.out, args, outs)
    op.overloads.out(*args, **outs)
    assert_same_bits(tuple(outs.values()), results)
    assert_same_bits(
        torch.compile(lambda *args: op.overloads.default(*args), fullgraph=True)(*args), results
    )


@pytest.mark.parametrize("on_meta", [False, True])
def test_an_error_names_the_weight(device, on_meta):
    device = "meta" if on_meta else device
    first, second = (on(device, make("Q8_0", 16, columns)) for columns in (64, 32))
    x = torch.zeros(1, 64, device=device)
    with pytest.raises(RuntimeError, match=r"linear_group: weight 2: x has shape \[1, 64\]"):
        fusedops.linear_group(x, [first, second])
    with pytest.raises(ValueError, match="got 4 weights and 4 biases, but needs two or three"):
        fusedops.linear_group(x, [first] * 4)
