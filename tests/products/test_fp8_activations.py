"""`activations=torch.float8_e4m3fn`. Without a GPU, a plain product stands in for `_scaled_mm`."""

import copy

import products
import pytest
import torch
import weights
from backends import HAS_GPU, TRITON, move
from oracle import assert_same_bits
from products import HALVES, activations, make

import fusedops

FP8 = torch.float8_e4m3fn
BY_DENSE_COPY = ("fp8", "awq")  # in blocks, and by columns
pytestmark = pytest.mark.skipif(
    HAS_GPU and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8 tensor cores"
)


@pytest.fixture(autouse=True)
def scaled_products(monkeypatch):
    def counted(a, b, scale_a, scale_b, bias, out, **options):
        calls.append((b, out))
        if HAS_GPU:
            return real(a, b, scale_a, scale_b, bias, out=out, **options)
        return out.copy_(a.float() @ b.float() * scale_a * scale_b + (0 if bias is None else bias))

    calls, real = [], torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", counted)
    return calls


def rounded(matrix):
    scales = matrix.float().abs().amax(-1, keepdim=True) / 448
    return (matrix.float() / scales).to(FP8).double() * scales


def linear(x, weight, *args, **options):
    x, *args = (move(each, TRITON.device) for each in (x, *args))
    with TRITON.forced():
        weight = products.on(TRITON.device, weight)
        return fusedops.explain(fusedops.linear, x, weight, *args, activations=FP8, **options)


@pytest.mark.parametrize("dtype", HALVES if HAS_GPU else HALVES[:1])
@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "nf4", "int4", "mxfp4", "fp8", "awq"])
def test_both_operands_are_rounded_by_rows(name, dtype, scaled_products):
    weight = make(name, 16, 2304 if HAS_GPU or name == "Q4_K" else 256)
    dense = weights.dense(weight, dtype if name in BY_DENSE_COPY else torch.float32)
    x, bias = (
        activations(shape, dense, dtype) for shape in [(3, 86, dense.shape[1]), dense.shape[:1]]
    )
    ran = linear(x, weight, bias)
    assert len(scaled_products) == 1 and ran.variant.startswith("requantize") == (
        name not in BY_DENSE_COPY
    )
    exact, expected = x.double() @ dense.double().T + bias, rounded(x) @ rounded(dense).T + bias
    assert ran.result.dtype == dtype and scaled_products[0][1].data_ptr() == ran.result.data_ptr()
    assert (ran.result.cpu() - expected).norm() < 0.4 * (exact - expected).norm()


@pytest.mark.parametrize("rows_per_scale", [1, 12, 32])
def test_fp8_weights_are_used_as_they_are(rows_per_scale, scaled_products):
    torch.manual_seed(0)
    codes, scales = torch.randn(32, 64).to(FP8), torch.rand(-(-32 // rows_per_scale), 1).bfloat16()
    weight = fusedops.PackedWeight.affine(codes, scales, None, [rows_per_scale, 64])
    x = torch.randn(257, 64).bfloat16()
    around = torch.full((257, 64), 7, dtype=x.dtype, device=TRITON.device)
    linear(x, weight, out=around[:, ::2])
    assert_same_bits(scaled_products[0][0].T.cpu(), codes)
    expected = rounded(x) @ weights.dense(weight).double().T
    assert (around[:, ::2].cpu() - expected).norm() < 4e-3 * expected.norm()
    assert (around[:, 1::2] == 7).all()


@pytest.mark.parametrize("offset", [0, 1])
def test_an_out_at_any_offset(offset):
    weight, x = make("Q8_0", 16, 64), torch.randn(257, 64).bfloat16()
    memory = torch.zeros(257 * 16 + 1, dtype=x.dtype, device=TRITON.device)
    out = memory[offset : offset + 257 * 16].view(257, 16)
    linear(x, weight, out=out)
    assert_same_bits(out, linear(x, weight).result)


@pytest.mark.parametrize("tokens, rows", [(3, 16), *[(256, 16), (300, 24)] * HAS_GPU])
def test_few_tokens_and_odd_shapes_keep_their_precision(tokens, rows, scaled_products):
    weight, x = make("Q4_0", rows, 64), torch.randn(tokens, 64).bfloat16()
    assert_same_bits(linear(x, weight).result.cpu(), products.linear(TRITON, x, weight))
    assert not scaled_products


def test_a_cpu_has_no_such_units(scaled_products):
    weight, x = make("Q4_0", 16, 64), torch.randn(300, 64).bfloat16()
    assert_same_bits(fusedops.linear(x, weight, activations=FP8), fusedops.linear(x, weight))
    assert not scaled_products


def test_a_models_layers_and_their_gradient(scaled_products):
    def gradient(model):
        with TRITON.forced():
            return torch.autograd.grad(model(x).sum(), x)[0]

    model = torch.nn.Sequential(torch.nn.Linear(32, 16)).to(TRITON.device, torch.bfloat16)
    x = torch.randn(257, 32).to(TRITON.device, torch.bfloat16).requires_grad_()
    fusedops.nn.set_activations(fusedops.nn.quantize_model(model, "Q8_0"), FP8)
    first = gradient(copy.deepcopy(model))
    fusedops.nn.set_activations(model, None)
    assert_same_bits(gradient(model), first)
    assert len(scaled_products) == 1


def test_bad_arguments(device):
    weight, x = make("Q4_0", 16, 64).to(device), torch.ones(64, device=device)
    with pytest.raises(ValueError, match=r"activations is torch\.int8, but must be"):
        fusedops.linear(x, weight, activations=torch.int8)
    with pytest.raises(RuntimeError, match="FP8 activations are not batch invariant"):
        fusedops.linear(x, weight, batch_invariant=True, activations=FP8)
    with pytest.raises(ValueError, match="has no QuantizedLinear"):
        fusedops.nn.set_activations(torch.nn.Linear(2, 2), FP8)
