"""The adapters, on the real diffusers and transformers."""

import importlib
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import gguf
import gguf_files
import oracle
import pytest
import torch
from oracle import assert_same_bits, random_values
from products import assert_accurate, is_fused

import fusedops
from fusedops._formats import samples
from fusedops.integrations import UnsupportedHostError, disable, enable, is_enabled

pytestmark = pytest.mark.xdist_group("hosts")  # importing them takes seconds


def kernels_of(call, *args, **kwargs):
    """The result, and how many of our kernels made it."""
    ran = fusedops.explain(call, *args, **kwargs)
    assert "reference" not in dict(ran.kernels)
    return ran.result, len(ran.kernels)


def gguf_parameter(qtype, device):
    from diffusers.quantizers.gguf.utils import GGUFParameter

    data = samples.gguf((8, 512), device, qtype)[0]
    return data, GGUFParameter(data, quant_type=gguf.GGMLQuantizationType[qtype])


@pytest.mark.parametrize("qtype", ["Q4_K", "Q8_0", "IQ4_NL", "IQ2_XS"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=oracle.name)
def test_diffusers_gguf_layers_get_the_weights_of_llama_cpp(device, qtype, dtype):
    from diffusers.quantizers.gguf import gguf_quantizer, utils

    layer = utils.GGUFLinear(512, 8, bias=True, compute_dtype=dtype, device=device)
    data, layer.weight = gguf_parameter(qtype, device)
    exact = torch.from_numpy(gguf.dequantize(data.cpu().numpy(), layer.weight.quant_type))
    x = random_values((3, 512), dtype).to(device)
    usual = torch.float32 if qtype == "IQ2_XS" else utils.dequantize_gguf_tensor(layer.weight).dtype
    with enable("diffusers"):
        result, kernels = kernels_of(layer, x)
        for module in (utils, gguf_quantizer):
            assert_same_bits(module.dequantize_gguf_tensor(layer.weight), exact.to(usual))
    assert kernels == 1
    assert_accurate(result, x, exact.to(device), layer.bias.to(dtype))


def test_diffusers_opens_a_file_with_every_type(tmp_path):
    from diffusers.models.model_loading_utils import load_gguf_checkpoint
    from diffusers.quantizers.gguf import utils

    kinds = gguf.GGMLQuantizationType.__members__
    names = [
        format.name for format in fusedops.formats() if format.name in kinds and format.bits < 16
    ]
    writer, tensors = gguf.GGUFWriter(tmp_path / "m.gguf", "flux"), {}
    for name in names:
        tensors[name] = samples.gguf((4, 256), "cpu", name)[0]
        writer.add_tensor(name, tensors[name].numpy(), raw_dtype=kinds[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with enable("diffusers"):
        for name, parameter in load_gguf_checkpoint(tmp_path / "m.gguf").items():
            values = utils.dequantize_gguf_tensor(parameter)
            assert_same_bits(values, oracle.dequantize_gguf(tensors.pop(name), name, values.dtype))
            assert utils.dequantize_gguf_tensor(parameter.to("meta")).shape == values.shape
    assert not tensors
    with pytest.raises(ValueError, match="unsupported"):
        load_gguf_checkpoint(tmp_path / "m.gguf")


def test_diffusers_nvfp4(device):
    from diffusers.quantizers.bfl import utils

    layer = utils.BFLNVFP4Linear(64, 8, compute_dtype=torch.bfloat16).bfloat16()
    packed = utils.quantize_nvfp4(random_values((8, 64), torch.float32))
    layer.weight.data, layer.weight_scale, layer.weight_scale_2 = packed
    layer, x = layer.to(device), random_values((3, 64), torch.bfloat16).to(device)
    theirs = utils.dequantize_nvfp4(*packed)
    with enable("diffusers"):
        assert_same_bits(utils.dequantize_nvfp4(*packed), theirs)
        assert kernels_of(utils.dequantize_nvfp4, *packed)[1] == 1
        ran = fusedops.explain(layer, x)
    assert is_fused(ran)
    assert_accurate(ran.result, x, theirs.to(device), layer.bias)


def test_an_enabled_diffusers_layer_compiles():
    from diffusers.quantizers.gguf import utils

    layer = utils.GGUFLinear(512, 8, compute_dtype=torch.float32)
    layer.weight, x = gguf_parameter("Q4_K", "cpu")[1], random_values((3, 512), torch.float32)
    torch.compiler.reset()
    with enable("diffusers"):
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        compiled(x)
        result, kernels = kernels_of(compiled, x)
        assert_same_bits(result, layer(x))
    assert kernels == 1


def test_what_we_do_not_cover_goes_to_the_host():
    from diffusers.quantizers.gguf import utils

    plain, (_, on_meta) = torch.ones(4), gguf_parameter("Q8_0", "cpu")
    with enable("diffusers"):
        assert utils.dequantize_gguf_tensor(plain) is plain
        assert kernels_of(utils.dequantize_gguf_tensor, on_meta.to("meta"))[1] == 0


def test_enable_and_disable():
    from diffusers.quantizers.gguf import utils

    theirs, (_, weight) = utils.dequantize_gguf_tensor, gguf_parameter("Q4_K", "cpu")
    random_state = torch.get_rng_state()
    enable("diffusers")
    try:
        kept = utils.dequantize_gguf_tensor
        with enable("diffusers"):
            assert utils.dequantize_gguf_tensor is kept
        assert (is_enabled("diffusers"), is_enabled("transformers")) == (True, False)
    finally:
        disable("diffusers")
    disable("diffusers")
    assert utils.dequantize_gguf_tensor is theirs
    assert kernels_of(kept, weight)[1] == 0
    assert torch.equal(torch.get_rng_state(), random_state)
    with pytest.raises(ValueError, match="name is 'vllm', but must be one of diffusers"):
        enable("vllm")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda theirs: lambda weight, scales: None, r"takes \(weight, scales\)"),
        (
            lambda theirs: (
                lambda weight, weight_scale, weight_scale_2: theirs(
                    weight, weight_scale, 1 / weight_scale_2
                )
            ),
            "gives other values",
        ),
        (None, "is gone"),
    ],
)
def test_a_changed_host_is_refused_whole(monkeypatch, change, reason):
    from diffusers.quantizers.bfl import utils
    from diffusers.quantizers.gguf.utils import GGUFLinear

    forward = GGUFLinear.forward_native
    if change:
        monkeypatch.setattr(utils, "dequantize_nvfp4", change(utils.dequantize_nvfp4))
    else:
        monkeypatch.delattr(utils, "dequantize_nvfp4")
    with pytest.raises(UnsupportedHostError, match=f"diffusers 0.*dequantize_nvfp4 {reason}"):
        enable("diffusers")
    assert GGUFLinear.forward_native is forward
    assert not is_enabled("diffusers")


def test_packed_is_refused_whole_by_a_changed_host(monkeypatch):
    from transformers import modeling_utils

    monkeypatch.setattr(modeling_utils, "get_hf_quantizer", lambda model: None)
    with pytest.raises(UnsupportedHostError, match=r"get_hf_quantizer takes \(model\)"):
        enable("transformers", packed=True)
    assert not is_enabled("transformers")


@pytest.mark.parametrize(
    ("host", "old", "needed"), [("transformers", "5.8.0", "5.17"), ("diffusers", "0.9.1", "0.43")]
)
def test_an_old_host_is_refused(monkeypatch, host, old, needed):
    monkeypatch.setattr(importlib.import_module(host), "__version__", old)
    with pytest.raises(UnsupportedHostError, match=f"{old}.*needs {host} {needed} or later"):
        enable(host)


def stays_packed():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(gguf_files.FOLDER, gguf_file="qwen3.gguf")
    return isinstance(model.lm_head, fusedops.nn.QuantizedLinear)


def test_a_block_restores_the_previous_state():
    with enable("transformers", packed=True):
        with enable("transformers"):
            assert stays_packed()
            disable("transformers")
        assert stays_packed()
    with enable("transformers"):
        with enable("transformers", packed=True):
            pass
        assert is_enabled("transformers") and not stays_packed()


def test_blocks_that_overlap():
    first, second = enable("transformers"), enable("transformers", packed=True)
    first.__exit__(None, None, None)
    try:
        assert stays_packed()
    finally:
        second.__exit__(None, None, None)
    assert not is_enabled("transformers")


@pytest.mark.parametrize("host", ["diffusers", "transformers"])
def test_enable_among_empty_weights(host):
    import accelerate

    with accelerate.init_empty_weights(), torch.device("meta"), enable(host):
        assert is_enabled(host)


def test_the_comfyui_node(monkeypatch):
    """On a stand-in for ComfyUI-GGUF's module, which is loaded after the node."""
    handlers, host = [], ModuleType("stand_in")
    server = SimpleNamespace(instance=SimpleNamespace(add_on_prompt_handler=handlers.append))
    monkeypatch.setitem(sys.modules, "server", SimpleNamespace(PromptServer=server))
    node = runpy.run_path(str(Path(__file__).parents[2] / "examples/comfyui_fusedops.py"))
    host.GGMLTensor, host.dequantize_tensor = type("GGMLTensor", (torch.Tensor,), {}), lambda *_: 0
    monkeypatch.setitem(sys.modules, "stand_in", host)
    assert (node["NODE_CLASS_MAPPINGS"], handlers[0]("prompt")) == ({}, "prompt")

    data = samples.gguf((4, 256), "cpu", "IQ2_XS")[0]
    tensor = host.GGMLTensor(data)
    tensor.tensor_type, tensor.tensor_shape = (
        gguf.GGMLQuantizationType.IQ2_XS,
        torch.Size([4, 16, 16]),
    )
    expected = oracle.dequantize_gguf(data, "IQ2_XS", torch.bfloat16).view(4, 16, 16)
    torch.compiler.reset()
    for call in (
        host.dequantize_tensor,
        torch.compile(host.dequantize_tensor, fullgraph=True, backend="eager"),
    ):
        assert_same_bits(call(tensor, torch.bfloat16), expected)
    assert host.dequantize_tensor(torch.ones(2), torch.bfloat16) == 0


def test_a_host_that_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(ImportError, match="pip install diffusers"):
        enable("diffusers")
