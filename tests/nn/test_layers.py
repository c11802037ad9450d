"""What the three layers share, and that they work wherever torch's own do."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import weights
from oracle import assert_same_bits
from products import assert_no_reference
from safetensors.torch import load_file, save_file
from torch import nn

import fusedops
from fusedops.nn import (
    QuantizedEmbedding,
    QuantizedExperts,
    QuantizedLinear,
    dequantize_model,
    quantize_model,
)


def mlp(**relu):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(**relu), nn.Linear(8, 8), nn.ReLU(**relu))


@pytest.mark.parametrize("name", weights.MAKERS)
def test_every_format_in_every_layer(tmp_path, device, name):
    matrix, stack = weights.make(name, 32, 256), weights.make(name, 32, 256, (3,))
    dense, experts = weights.dense(matrix), weights.dense(stack)
    x, ids, bias = torch.randn(2, 256), torch.tensor([[2, 0], [1, 2]]), torch.randn(3, 32)
    by_expert = torch.einsum("tk,tsnk->tsn", x.double(), experts[ids].double()) + bias[ids]
    for layer, inputs, expected in [
        (
            QuantizedLinear.from_weight(matrix, bias[0]),
            [x],
            x.double() @ dense.double().T + bias[0],
        ),
        (QuantizedEmbedding.from_weight(matrix), [ids], dense[ids]),
        (QuantizedExperts.from_weight(stack, bias), [x, ids], by_expert),
    ]:
        save_file(layer.state_dict(), file := tmp_path / type(layer).__name__)
        again = type(layer).from_state_dict(load_file(file)).to(device)
        ran = fusedops.explain(again, *(tensor.to(device) for tensor in inputs))
        assert_no_reference(ran, device)
        assert (ran.result.cpu() - expected).norm() <= 1e-5 * expected.norm()
        assert_same_bits(again.weight, experts if isinstance(layer, QuantizedExperts) else dense)


def test_bad_arguments():
    matrix, stack = weights.make("Q8_0", 4, 32), weights.make("Q8_0", 4, 32, (2,))
    for call, message in [
        (lambda: QuantizedLinear.from_weight(stack), r"needs \[out_features, in_features\]"),
        (lambda: QuantizedExperts(matrix), r"needs \[num_experts, "),
        (
            lambda: QuantizedExperts(stack, torch.ones(4)),
            r"bias has shape \[4\], but needs \[2, 4\]",
        ),
        (
            lambda: QuantizedEmbedding(torch.ones(4, 32)),
            "weight is a Tensor, but must be a PackedWeight",
        ),
        (lambda: QuantizedEmbedding.from_weight(matrix, torch.ones(4)), "bias cannot be given"),
        (
            lambda: dequantize_model(nn.Sequential(QuantizedExperts(stack))),
            "0 is a QuantizedExperts",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_an_embedding_keeps_its_dtype():
    saved = QuantizedEmbedding(weights.make("Q8_0", 4, 32)).bfloat16()
    assigned = QuantizedEmbedding(saved.packed_weight.to("meta"))
    assigned.load_state_dict(saved.state_dict(), assign=True)
    for layer in (assigned, QuantizedEmbedding.from_state_dict(saved.state_dict())):
        assert_same_bits(
            layer(torch.tensor([3])), saved.packed_weight.dequantize(torch.bfloat16)[3:]
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: model(x),
        lambda model, x: model(x[:0]),
        lambda model, x: model(x[0, 0]),
        lambda model, x: torch.inference_mode()(model)(x),
        lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
        lambda model, x: torch.func.jvp(model, (x,), (x,))[1],
        lambda model, x: torch.func.vmap(torch.func.jacrev(model))(x[0]),
        lambda model, x: torch.func.hessian(lambda x: model(x).square().sum())(x[0, 0]),
        lambda model, x: torch.autograd.functional.hvp(lambda x: model(x).square().sum(), x, x)[1],
        lambda model, x: torch.func.functional_call(model, {"0.bias": x[0, 0]}, x),
        lambda model, x: torch.export.export(model, (x,), strict=True).module()(x),
        pytest.param(
            lambda model, x: torch.jit.trace(model, x)(x + 1),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "trace"), reason="gone from this torch"
            ),
        ),
        lambda model, x: model[0](torch.nested.nested_tensor([x[0], x[1, :2]])).unbind()[1],
        lambda model, x: model[0](
            torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged)
        ).values(),
        lambda model, x: model[0](x[0].to_sparse()),
        lambda model, x: F.linear(x, model[0].weight),
        lambda model, x: torch.inference_mode()(F.linear)(x, model[0].weight, model[0].bias),
        lambda model, x: x @ model[0].weight[2:5].T,
    ],
)
def test_it_works_where_a_dense_layer_does(use, dtype):
    model, x = quantize_model(mlp(inplace=True)).to(dtype), torch.randn(2, 5, 8, dtype=dtype)
    dense = dequantize_model(copy.deepcopy(model))
    assert type(dense[0]) is nn.Linear
    torch.testing.assert_close(use(model, x), use(dense, x))


@pytest.mark.parametrize("skip", [(), "layers.0.*"])
def test_a_transformer_encoder_with_padding(skip):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    model.layers[1].register_forward_hook(lambda *_: None)
    x, padding = torch.randn(2, 2, 8), torch.tensor([[False, False], [False, True]])
    with torch.no_grad():
        result = quantize_model(model, skip=skip)(x, src_key_padding_mask=padding)
        expected = dequantize_model(model)(x, src_key_padding_mask=padding)
    torch.testing.assert_close(result[~padding], expected[~padding])


def test_numpy_numbers_as_settings():
    state = quantize_model(mlp(), group_size=np.int64(4)).state_dict()
    block = np.array([1, 4])
    layer = QuantizedLinear(
        "dequantize_per_block", state["0.weight_q"], state["0.weight_scales"], None, block
    )
    assert torch.equal(layer.state_dict()["_extra_state"], state["0._extra_state"])


def test_the_weight_follows_the_dtype_of_an_assigned_checkpoint():
    with torch.device("meta"):
        model = quantize_model(mlp())
    model.load_state_dict(quantize_model(mlp().bfloat16()).state_dict(), assign=True)
    assert model[0].weight.dtype == torch.bfloat16


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_accelerate_loads_and_offloads(tmp_path, place):
    import accelerate

    saved, file, x = quantize_model(mlp()), str(tmp_path / "model.safetensors"), torch.ones(8)
    save_file(saved.state_dict(), file, {"format": "pt"})
    with accelerate.init_empty_weights():
        model = mlp()
    options = {"offload_folder": tmp_path, "offload_buffers": True}
    accelerate.load_checkpoint_and_dispatch(
        quantize_model(model), file, {"0": "cpu", "2": place}, **options
    )
    for _ in range(2):
        assert torch.equal(model(x), saved(x))
    assert model[2].weight_q.is_meta == (place == "disk")
    assert model.state_dict().keys() == saved.state_dict().keys()


def test_accelerate_loads_over_earlier_values(tmp_path):
    import accelerate

    saved, model, file = (
        quantize_model(mlp())[2],
        quantize_model(mlp())[0],
        tmp_path / "a.safetensors",
    )
    save_file(saved.state_dict(), file, {"format": "pt"})
    accelerate.load_checkpoint_in_model(model, str(file), {"": "cpu"})
    assert torch.equal(model(torch.ones(8)), saved(torch.ones(8)))


def test_accelerate_cannot_load_another_format_in_silence(tmp_path):
    import accelerate

    data, file = weights.make("Q4_0", 4, 32).data, str(tmp_path / "model.safetensors")
    save_file(QuantizedLinear("dequantize_gguf", data, "Q4_0").state_dict(), file, {"format": "pt"})
    layer = QuantizedLinear("dequantize_gguf", data.repeat(1, 2)[:, :18], "Q2_0")
    accelerate.load_checkpoint_in_model(layer, file, {"": "cpu"})
    with pytest.raises(RuntimeError, match=r"saved as.*Q4_0"):
        layer(torch.ones(64))
