"""quantize_dynamic_asymmetric, beside ONNX's DynamicQuantizeLinear."""

import itertools

import numpy as np
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator
from oracle import assert_same_bits

import fusedops
from fusedops import quantize_dynamic_asymmetric


def by_onnx(x):
    node = helper.make_node("DynamicQuantizeLinear", ["x"], ["y", "scale", "zero"])
    return tuple(map(torch.tensor, ReferenceEvaluator(node).run(None, {"x": x.float().numpy()})))


def test_onnx_s_conformance_cases(device, monkeypatch):
    from onnx.backend.test.case.node import dynamicquantizelinear as cases

    found = []
    monkeypatch.setattr(
        cases, "expect", lambda _, inputs, outputs, name: found.append((*inputs, outputs))
    )
    cases.DynamicQuantizeLinear.export()
    assert len(found) >= 3
    for x, expected in found:
        results = quantize_dynamic_asymmetric(torch.tensor(x, device=device), x.shape)
        assert_same_bits(
            tuple(result.squeeze() for result in results),
            tuple(torch.tensor(np.array(values)) for values in expected),
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("block", [(1, 70), (1, 32), (2, 1), (4, 100)])
def test_each_block_is_as_in_onnx(device, block, dtype):
    x = (
        torch.randn(70, 5, generator=torch.Generator().manual_seed(0)).T
        + torch.arange(-4, 6, 2)[:, None]
    ).to(dtype)
    x[2, :32] = 0
    ran = fusedops.explain(quantize_dynamic_asymmetric, x.to(device), block)
    assert len(ran.kernels) >= 1 and ran.path != "reference"
    q, scales, zeros = ran.result
    for row, column in itertools.product(*map(range, scales.shape)):
        place = tuple(
            slice(at * size, (at + 1) * size) for at, size in zip((row, column), block, strict=True)
        )
        assert_same_bits((q[place], scales[row, column], zeros[row, column]), by_onnx(x[place]))
    signed = quantize_dynamic_asymmetric(x.to(device), block, torch.int8)
    assert_same_bits(
        *(fusedops.dequantize_per_block(*parts, block) for parts in (signed, ran.result))
    )


def test_a_block_that_is_not_finite_stays_so(device):
    x = torch.tensor([[1, torch.nan], [1, torch.inf], [1, -torch.inf], [0, 255]], device=device)
    values = fusedops.dequantize_per_block(*quantize_dynamic_asymmetric(x, [1, 2]), [1, 2])
    assert values.isfinite().tolist() == [[False] * 2] * 3 + [[True] * 2]


def test_the_op_and_its_errors(device):
    x = torch.randn(6, 8, device=device)
    for layout in (x, x.T, x[:0], x.clone().requires_grad_()):
        torch.library.opcheck(
            torch.ops.fusedops.quantize_dynamic_asymmetric.default, (layout, [1, 4])
        )
    for args, message in [
        ((x.int(), [1, 4]), "x is int32"),
        ((x, [4]), "block_size"),
        ((x, [1, 4], torch.int16), "dtype is int16"),
    ]:
        with pytest.raises(RuntimeError, match=f"quantize_dynamic_asymmetric: .*{message}"):
            quantize_dynamic_asymmetric(*args)
