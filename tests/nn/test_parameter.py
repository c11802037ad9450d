"""`layer.weight`: it reads as the dense weight, and a write takes effect or raises."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import weights
from oracle import assert_same_bits
from products import assert_no_reference
from safetensors.torch import load, save
from torch import nn

import fusedops
from fusedops.nn import QuantizedEmbedding, QuantizedExperts, QuantizedLinear, quantize_model


@pytest.fixture
def layer(device):
    return QuantizedLinear.from_weight(weights.make("Q8_0", 8, 64)).to(device)


def is_packed(layer):
    return "weight_data" in layer.state_dict()


def weight_in_use(layer):
    with torch.no_grad():
        return layer(torch.eye(64, device=layer.weight.device)).T


def test_it_is_a_frozen_parameter_that_is_described_without_decoding(layer):
    def described():
        (weight,) = layer.parameters()
        return weight.shape, weight.T.shape, weight.requires_grad, weight.nbytes, repr(weight)[:18]

    ran = fusedops.explain(described)
    assert ran.result == ((8, 64), (64, 8), False, 8 * 68, "PackedTensor(Q8_0,")
    assert ran.kernels == () and not [*layer.buffers()]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reading_leaves_it_packed(layer, mode):
    weight, expected, file = layer.weight, layer.packed_weight.dequantize(), io.BytesIO()
    torch.save(weight, file)
    for read in (
        nn.Parameter,
        copy.deepcopy,
        lambda w: torch.tensor(w.tolist(), device=w.device),
        lambda w: torch.tensor(np.asarray(w.cpu()), device=w.device),
        lambda w: torch.cat([w[:3], w[3:]]),
        lambda w: torch.stack([*w])[::2, 5:],
        lambda w: w[:, 32:].T.contiguous().view(-1)[7:],
        lambda w: w.view(2, 4, 64)[1].view(torch.int32),
        lambda w: torch.empty_like(w).copy_(w),
        lambda w: torch.zeros(8, 64, device=w.device).copy_(w),
        lambda w: F.pad(w, (0, 0, 0, 3)) + w.new_zeros(11, 64),
        lambda w: w.clone().mul_(2) + w.double().float(),
    ):
        with mode():
            assert_same_bits(read(weight) + 0, read(expected) + 0)
    assert_same_bits(torch.load(io.BytesIO(file.getvalue())), expected)
    assert is_packed(layer)


@pytest.mark.parametrize("name", weights.MAKERS)
def test_slices_of_every_format(name):
    packed = weights.make(name, 64, 256, (3,))
    weight, expected = QuantizedExperts(packed).weight, weights.dense(packed)
    for index in np.s_[1, 1:, (0, 3), (..., slice(128, None)), (slice(None), slice(32, 64))]:
        assert_same_bits(weight[index].clone() + 0, expected[index] + 0)


def test_other_code_that_takes_its_memory_gets_the_values(layer):
    expected, dense = layer.packed_weight.dequantize(), nn.Linear(64, 8)
    dense.weight.data = layer.weight.clone()
    assert_same_bits(dense.weight, expected)
    assert_same_bits(load(save({"a": layer.weight.clone()}))["a"], expected.cpu())
    assert is_packed(layer)


def add_to_data(weight):
    weight.data += 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.zero_(),
        lambda weight: weight.detach().T[3:].zero_(),
        lambda weight: weight.__setitem__(2, 0),
        lambda weight: weight[:2].copy_(weight[4:6]),
        lambda weight: setattr(weight, "data", torch.ones(8, 64, device=weight.device)),
        lambda weight: torch.ones(8, 64, out=weight, device=weight.device),
        lambda weight: torch._foreach_mul_([weight], 3),
        lambda weight: nn.init.constant_(weight, 0),
        add_to_data,
    ],
)
def test_a_write_takes_effect(layer, write, mode):
    expected, weight = layer.packed_weight.dequantize(), layer.weight
    with mode():
        write(expected), write(weight)
    assert_same_bits(weight_in_use(layer) + 0, expected + 0)
    assert layer.weight is weight
    again = QuantizedLinear.from_weight(weights.make("Q8_0", 8, 64).to(weight.device))
    again.weight.zero_()
    again.load_state_dict(load(save(layer.state_dict())))
    assert_same_bits(weight_in_use(again) + 0, expected + 0)


def test_other_writes_raise():
    layer = QuantizedLinear.from_weight(weights.make("Q8_0", 8, 64))
    for write in (lambda w: w.numpy().fill(0), lambda w: w.t_(), lambda w: w.resize_(3)):
        with pytest.raises((RuntimeError, ValueError), match=r"read-only|cannot reshape"):
            write(layer.weight)
    assert is_packed(layer)


def test_a_write_that_changes_nothing_leaves_it_packed(layer):
    layer.load_state_dict({"weight": layer.packed_weight.dequantize()})
    assert is_packed(layer)


def test_a_packed_state_makes_it_packed_again(layer):
    state, expected = copy.deepcopy(layer.state_dict()), weight_in_use(layer)
    layer.load_state_dict({"weight": torch.ones(8, 64)})
    assert weight_in_use(layer).eq(1).all()
    layer.load_state_dict(state)
    assert is_packed(layer) and weight_in_use(layer).equal(expected)


def test_it_becomes_dense_only_when_it_is_trained(layer, device):
    x, dense = torch.randn(2, 64, device=device), layer.packed_weight.dequantize().requires_grad_()
    optimizers = [torch.optim.AdamW([w]) for w in (layer.requires_grad_().weight, dense)]
    weight_in_use(layer)
    assert is_packed(layer)
    layer(x).sum().backward(), F.linear(x, dense).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    assert type(layer.weight) is nn.Parameter
    assert_same_bits(layer.weight, dense)


def test_a_models_own_products_with_it_are_fused(device):
    table = QuantizedEmbedding(weights.make("Q8_0", 8, 64), dtype=torch.bfloat16).to(device)
    x, ids = torch.randn(2, 3, 64, device=device).bfloat16(), torch.tensor([5], device=device)
    weight, packed = table.weight, table.packed_weight
    ran = fusedops.explain(lambda: (F.linear(x, weight), x @ weight.T, F.embedding(ids, weight)))
    assert_no_reference(ran, device)
    assert not any(name.startswith("dequantize") for _, name in ran.kernels[:2])
    assert_same_bits(ran.result, (*[fusedops.linear(x, packed)] * 2, table(ids)))


def test_a_functional_call_with_other_tensors_leaves_it_as_it_was(layer, device):
    x, before = torch.ones(64, device=device), weight_in_use(layer)
    state = layer.state_dict() | {"weight_data": torch.zeros_like(layer.weight_data)}
    assert not torch.func.functional_call(layer, state, x).any()
    assert weight_in_use(layer).equal(before)


def test_ties_survive_casts_copies_and_compiling():
    model = nn.Sequential(nn.Embedding(8, 64), nn.Linear(64, 8))
    model[1].weight = model[0].weight
    model, ids = copy.deepcopy(quantize_model(model, "Q8_0", embeddings=True)), torch.arange(8)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for change in (lambda: None, model.bfloat16, lambda: model[0].weight.data.mul_(2)):
        change()
        if not is_packed(model[1]):
            compiled = torch.compile(model, backend="aot_eager")
        assert_same_bits(compiled(ids), model(ids))
        assert model[0].weight is model[1].weight


def test_an_exported_layer_is_saved_and_opens(tmp_path):
    layer, x = QuantizedLinear.from_weight(weights.make("nf4", 8, 64)), torch.randn(2, 64)
    for strict in (False, True):
        torch.export.save(torch.export.export(layer, (x,), strict=strict), tmp_path / "a.pt2")
        ran = fusedops.explain(torch.export.load(tmp_path / "a.pt2").module(), x)
        assert_same_bits(ran.result, layer(x))
        assert [name[:6] for _, name in ran.kernels] == ["linear"]
