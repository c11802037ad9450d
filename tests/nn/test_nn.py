"""QuantizedLinear and quantize_model."""

import copy
import pickle
import re

import oracle
import pytest
import torch
import torch.nn.functional as F
from backends import needs_gpu
from oracle import assert_same_bits, random_values
from products import assert_accurate, is_fused
from registered import OPS
from safetensors.torch import load_file, save_file
from torch import nn

import fusedops
from fusedops._formats import samples
from fusedops._runtime.native import library
from fusedops.nn import QuantizedLinear, quantize_model

FORMATS = [name for name in OPS if name.startswith("dequantize")]
every_format = pytest.mark.parametrize("name", FORMATS)


def layer_and_weight(name, device, shape=(64, 256)):
    args = OPS[name].sample(shape, device)[:-1]
    weight = getattr(oracle, name)(*args).to(device)
    weight = weight.T.contiguous() if name in ("dequantize_gptq", "dequantize_awq") else weight
    bias = random_values((len(weight),), torch.float32).to(device)
    return QuantizedLinear(getattr(fusedops, name), *args, bias=bias), weight


def inputs_for(layer, dtype=torch.float32):
    x = random_values((2, 3, layer.in_features), dtype) / 64
    return x.to(layer.bias.device).requires_grad_()


def saved_bytes(function, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        result = function(x)
    return result, sum(sizes)


@every_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=oracle.name)
def test_it_equals_a_dense_layer_without_saving_one(device, name, dtype):
    layer, weight = layer_and_weight(name, device)
    x = inputs_for(layer, dtype)
    assert_same_bits(layer.weight, weight)
    result, saved = saved_bytes(layer, x)
    assert saved <= layer.packed_weight.nbytes + layer.bias.nbytes
    expected = F.linear(x, weight.to(dtype), layer.bias.to(dtype))
    assert_accurate(result, x, weight, layer.bias.to(dtype))
    with torch.no_grad():
        ran = fusedops.explain(layer, x)
    assert_same_bits(ran.result, result)
    assert is_fused(ran) == (device == "cpu" or dtype != torch.float32)
    grad = random_values(result.shape, dtype).to(device)
    ran = fusedops.explain(torch.autograd.grad, result, (x, layer.bias), grad)
    for_x, for_bias = torch.autograd.grad(expected, (x, layer.bias), grad)
    if device == "cpu" and not (dtype == torch.bfloat16 and library.fusedops_multiplies_bfloat16()):
        for_x = (grad.float() @ weight.to(dtype).float()).to(dtype)  # torch's would be very slow
    assert_same_bits(ran.result, (for_x, for_bias))
    assert device == "cuda" or len(ran.kernels) == 1  # a GPU's backward runs on another thread


@pytest.mark.parametrize("name", ["dequantize_gptq", "dequantize_mxfp4"])
def test_transpose_does_not_change_the_layer(name):
    args = OPS[name].sample((64, 256), "cpu")[:-1]
    assert_same_bits(*(QuantizedLinear(name, *args, transpose=t).weight for t in (False, True)))


@every_format
def test_casts_leave_the_packed_tensors_alone(device, name):
    layer, weight = layer_and_weight(name, "cpu")
    before = [tensor.clone() for tensor in layer.packed_weight.tensors.values()]
    layer = layer.half().double().type(torch.float16).to(device, torch.bfloat16)
    assert_same_bits(tuple(layer.packed_weight.tensors.values()), tuple(before))
    assert layer.packed_weight.device.type == layer.weight.device.type == device
    assert layer.bias.dtype == torch.bfloat16
    assert_same_bits(layer.weight, weight.bfloat16())


@every_format
def test_saving_and_loading(tmp_path, name):
    layer, weight = layer_and_weight(name, "cpu")
    save_file(nn.ModuleDict({"fc": layer}).state_dict(), tmp_path / "layer.safetensors")
    state = load_file(tmp_path / "layer.safetensors")

    empty = [nn.ModuleDict({"fc": copy.deepcopy(layer)}).to("meta") for _ in range(2)]
    empty[0].load_state_dict(state, assign=True)
    empty[1].to_empty(device="cpu").load_state_dict(state)
    rebuilt = [QuantizedLinear.from_state_dict(state, "fc."), pickle.loads(pickle.dumps(layer))]
    for loaded in [model["fc"] for model in empty] + rebuilt:
        assert_same_bits((loaded.weight, loaded.bias), (weight, layer.bias))


def test_weights_of_another_format_are_refused():
    data = samples.gguf((4, 64), "cpu", "Q4_0")[0]
    state = QuantizedLinear("dequantize_gguf", data, 2).state_dict()
    same_size = QuantizedLinear("dequantize_gguf", torch.zeros_like(data), "IQ4_NL")
    with pytest.raises(RuntimeError, match=r"saved as.*Q4_0.*but this layer is.*IQ4_NL"):
        same_size.load_state_dict(state)
    assert not same_size.weight_data.any()
    with pytest.raises(RuntimeError, match=r"data was saved as torch\.int8"):
        same_size.load_state_dict({"weight_data": data.view(torch.int8)})
    same_size.load_state_dict({"weight_data": data})  # as another library would save it
    assert torch.equal(same_size.weight_data, data)

    newer = bytes(state["_extra_state"].tolist()).replace(b'"version": 1', b'"version": 2')
    for stored, message in [(newer, "version 2; upgrade"), (newer[:-9], "damaged")]:
        with pytest.raises(ValueError, match=message):
            QuantizedLinear.from_state_dict(state | {"_extra_state": torch.tensor(list(stored))})


def test_a_state_that_lacks_a_tensor_says_so():
    layer, _ = layer_and_weight("dequantize_awq", "cpu")
    state = {key: layer.state_dict()[key] for key in ("weight_qweight", "weight_scales", "bias")}
    assert layer.load_state_dict(state, strict=False).missing_keys == ["weight_qzeros"]


def test_bad_arguments():
    data = samples.gguf((4, 64), "cpu", "Q4_0")[0]
    for args, kwargs, message in [
        (("scale_mul", data, 2.0), {}, "op is 'scale_mul', but must be one of dequantize_"),
        (("dequantize_gguf", data), {}, "missing a required argument: 'qtype'"),
        (("dequantize_gguf", data, "Q4_K"), {}, "dequantize_gguf: data"),
        (("dequantize_gguf", data[None], "Q4_0"), {}, "shape [1, 4, 64], but a weight is a matrix"),
        (("dequantize_gguf", data, "Q4_0", torch.half), {}, "out_dtype cannot be given"),
        (("dequantize_gguf", data, "Q4_0"), {"bias": torch.ones(3)}, "bias has shape [3]"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=re.escape(message)):
            QuantizedLinear(*args, **kwargs)
    with pytest.raises(RuntimeError, match=re.escape("must be a float tensor [..., 64]")):
        QuantizedLinear("dequantize_gguf", data, "Q4_0")(torch.ones(2, 32))
    with pytest.raises(ValueError, match=r"format is torch\.uint8, but must be one of int8"):
        quantize_model(nn.Linear(4, 4), torch.uint8)
    with pytest.raises(ValueError, match="group_size is 0"):
        quantize_model(nn.Linear(4, 4), group_size=0)


@pytest.mark.parametrize("name", ["dequantize_gguf", "dequantize_per_block"])
def test_compiled_it_saves_no_dense_weight(device, name):
    layer, weight = layer_and_weight(name, device)
    x = inputs_for(layer)
    torch.compiler.reset()
    result, saved = saved_bytes(torch.compile(layer, fullgraph=True), x)
    assert saved < weight.nbytes / 2
    torch.testing.assert_close(result, layer(x))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, layer(x))))


def test_export_and_autocast(device):
    layer, weight = layer_and_weight("dequantize_bnb4", device)
    x = inputs_for(layer)
    assert_same_bits(torch.export.export(layer, (x.detach(),)).module()(x), layer(x))
    with torch.autocast(device, torch.bfloat16):
        results = layer(x), F.linear(x, weight, layer.bias)
    assert_accurate(results[0], x.bfloat16(), weight, layer.bias.bfloat16())
    assert_same_bits(*(torch.autograd.grad(result.sum(), x) for result in results))


@every_format
def test_float64_takes_the_dense_weight(name):
    layer, _ = layer_and_weight(name, "cpu")
    x = inputs_for(layer, torch.float64)
    result, saved = saved_bytes(layer, x)
    assert saved <= x.nbytes + 2 * layer.bias.nbytes
    assert_same_bits(result, F.linear(x, layer.double().weight, layer.bias))


def test_tensors_in_another_spelling(device):
    data = samples.gguf((8, 64), device, "Q8_0")[0]
    q = data[:, :64].view(torch.int8)
    for layer in (
        QuantizedLinear("dequantize_gguf", data.view(torch.int8), "Q8_0"),
        QuantizedLinear("dequantize_per_tensor", q, 0.25, 3),
        QuantizedLinear("dequantize_per_channel", q, torch.tensor(0.5, device=device), None, -1),
        QuantizedLinear("dequantize_nvfp4", data[:, :32], data[:, :4] % 64, 0.5),
    ):
        x = random_values((3, 64), torch.bfloat16).to(device)
        assert_accurate(layer(x), x, layer.weight)


def small_model():
    torch.manual_seed(0)
    twice, embedding, head = nn.Linear(64, 64), nn.Embedding(10, 64), nn.Linear(64, 10, bias=False)
    head.weight = embedding.weight
    attention = nn.TransformerEncoderLayer(64, 2, 96, dropout=0.0, batch_first=True)
    return nn.Sequential(embedding, twice, twice, attention, nn.Linear(64, 64), head).eval()


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=oracle.name)
@pytest.mark.parametrize("group_size", [None, 40])
def test_quantize_model(device, dtype, group_size):
    dense, model = small_model().to(device), small_model().to(device)
    assert quantize_model(model, dtype, group_size=group_size, skip="4") is model
    swapped = [name for name, layer in model.named_modules() if type(layer) is QuantizedLinear]
    assert swapped == ["1", "3.linear1", "3.linear2"]
    assert model[1] is model[2]
    for name in swapped:
        weight = dense.get_submodule(name).weight
        block = [1, group_size or weight.shape[1]]
        q, scales = oracle.quantize_dynamic(weight, block, dtype)
        weight.data = oracle.dequantize_per_block(q, scales, None, block).to(device)
    tokens = torch.arange(10, device=device)[None]
    torch.testing.assert_close(model(tokens), dense(tokens))


def test_a_model_is_built_on_meta_and_then_loaded():
    saved = quantize_model(small_model())
    with torch.device("meta"):
        model = quantize_model(small_model())
    assert model[1].weight_q.is_meta
    model.load_state_dict(saved.state_dict(), assign=True)
    assert_same_bits(model(torch.arange(10)[None]), saved(torch.arange(10)[None]))


@needs_gpu
def test_peak_memory_is_one_dense_layer():
    data = samples.gguf((4096, 4096), "cuda", "Q4_K")[0]
    model = nn.Sequential(*(QuantizedLinear("dequantize_gguf", data, "Q4_K") for _ in range(8)))
    x = torch.zeros(16, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    model(x).sum().backward()  # allocates cuBLAS's workspaces
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(x).sum().backward()
    assert torch.cuda.max_memory_allocated() - before <= 4096 * 4096 * 2 + 8 * x.nbytes
