"""diffusers' models in packed layers. The oracle is a dense model, or diffusers' own quantizer."""

import copy
import json

import gguf
import pytest
import torch
from backends import needs_gpu

from fusedops._cli.main import main
from fusedops.integrations import enable, quantization_config
from fusedops.nn import QuantizedLinear, dequantize_model, quantize_model

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.xdist_group("hosts")


def flux():
    torch.manual_seed(0)
    sizes = dict.fromkeys(("in_channels", "joint_attention_dim", "pooled_projection_dim"), 64)
    heads = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (8, 12, 12)}
    return diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, **sizes, **heads
    ).eval()


@torch.no_grad()
def denoised(model, device="cpu"):
    torch.manual_seed(1)
    inputs = [torch.randn(1, 16, 64), torch.randn(1, 8, 64), torch.randn(1, 64), torch.ones(1)]
    inputs += [torch.zeros(16, 3), torch.zeros(8, 3)]
    return model(*(tensor.to(device, model.dtype) for tensor in inputs)).sample.float().cpu()


def count_packed(model):
    layers = [layer for layer in model.modules() if isinstance(layer, QuantizedLinear)]
    return sum(layer.weight.element_size() < 2 for layer in layers)


def assert_like(model, expected, device="cpu", packed=28, tolerance=2e-5):
    assert (denoised(model, device) - expected).norm() <= tolerance * expected.norm()
    assert count_packed(model) == packed


def loaded(folder, **options):
    with enable("diffusers", packed=True):
        return diffusers.FluxTransformer2DModel.from_pretrained(folder, **options)


def pipeline(model):
    return diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 5, model)


@pytest.mark.parametrize("most", ["1GB", "100KB"])
def test_quantizing_saving_and_converting(tmp_path, most):
    flux().save_pretrained(tmp_path / "dense", max_shard_size=most)
    expected = denoised(dequantize_model(quantize_model(flux(), "nf4")))
    model = loaded(tmp_path / "dense", quantization_config=quantization_config("nf4"))
    assert_like(model, expected)
    copy.deepcopy(model).save_pretrained(tmp_path / "packed", max_shard_size=most)
    assert_like(loaded(tmp_path / "packed"), expected)
    assert_like(loaded(tmp_path / "packed", torch_dtype=torch.bfloat16), expected, tolerance=0.03)
    with pytest.raises(ValueError, match="Unknown quantization type"):
        diffusers.FluxTransformer2DModel.from_pretrained(tmp_path / "packed")

    main(["convert", str(tmp_path / "packed"), str(tmp_path / "out"), "--dtype", "float32"])
    dequantize_model(model).save_pretrained(tmp_path / "again")
    for folder in ("out", "again"):
        assert_like(type(model).from_pretrained(tmp_path / folder), expected, packed=0)


def test_a_config_that_contradicts_the_weights_is_refused(tmp_path):
    quantize_model(flux(), "Q8_0").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"joint_attention_dim": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"context_embedder.weight: its shape is \[64, 64\]"):
        loaded(tmp_path)


def test_bitsandbytes(tmp_path):
    pytest.importorskip("bitsandbytes")
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit
    from safetensors.torch import save_file

    model, state = flux(), flux().state_dict()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            codes, quant_state = quantize_4bit(layer.weight.data, quant_type="nf4")
            state |= {f"{name}.weight.{k}": v.clone() for k, v in quant_state.as_dict(True).items()}
            state[f"{name}.weight"] = codes
            layer.weight.data = dequantize_4bit(codes, quant_state)
    model.register_to_config(
        quantization_config=diffusers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4"
        )
    )
    model.save_config(tmp_path)
    save_file(state, tmp_path / "diffusion_pytorch_model.safetensors")
    assert_like(loaded(tmp_path), denoised(model))


def test_a_gguf_file(tmp_path):
    dense, file = flux(), tmp_path / "flux.gguf"
    dense.save_config(tmp_path)
    writer, types = gguf.GGUFWriter(file, "flux"), gguf.GGMLQuantizationType
    for name, tensor in dense.state_dict().items():
        qtype = types.F32 if tensor.dim() == 1 else types.BF16 if "x_emb" in name else types.Q4_1
        data = gguf.quantize(tensor.numpy(), qtype)
        writer.add_tensor(name, data, raw_dtype=qtype)
        tensor.copy_(torch.tensor(gguf.dequantize(data, qtype)))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    with enable("diffusers", packed=True):
        model = type(dense).from_single_file(file, config=str(tmp_path), quantization_config=config)
    assert_like(model, denoised(dense), packed=27)
    model.save_pretrained(tmp_path / "saved")
    assert_like(loaded(tmp_path / "saved"), denoised(dense), packed=27)


def test_a_single_file_is_quantized_as_it_loads(tmp_path):
    flux().save_pretrained(tmp_path)
    file, config = tmp_path / "diffusion_pytorch_model.safetensors", quantization_config("Q8_0")
    with enable("diffusers", packed=True):
        model = type(flux()).from_single_file(
            file, config=str(tmp_path), quantization_config=config
        )
    assert_like(model, denoised(quantize_model(flux(), "Q8_0")))


def test_a_pipeline_is_saved_and_an_automatic_map_counts_packed_sizes(tmp_path):
    model = quantize_model(flux(), "Q4_0")
    pipeline(model).save_pretrained(tmp_path)
    most = {"cpu": sum(weight.nbytes for weight in flux().parameters()) // 3}
    again = loaded(tmp_path, subfolder="transformer", device_map="auto", max_memory=most)
    assert_like(again, denoised(model))
    assert not any(weight.is_meta for weight in again.parameters())


def test_a_lora_is_loaded_fused_and_unloaded():
    model = quantize_model(flux(), "Q8_0")
    dense, before = dequantize_model(copy.deepcopy(model)), denoised(model)
    name = "transformer.transformer_blocks.0.attn.to_v.lora_{}.weight"
    lora = {name.format("A"): torch.randn(4, 64), name.format("B"): torch.randn(64, 4)}
    for each in (dense, model):
        pipeline(each).load_lora_weights(dict(lora))
    assert_like(model, denoised(dense))
    pipeline(unloaded := copy.deepcopy(model)).unload_lora_weights()
    assert_like(unloaded, before)
    pipeline(model).fuse_lora()
    assert_like(model, denoised(dense), packed=27)


def test_offloading(tmp_path, device):
    import accelerate

    quantize_model(flux(), "Q8_0").save_pretrained(tmp_path)
    expected, place = denoised(loaded(tmp_path)), torch.device(device)
    places = {name: device for name, _ in flux().named_children()} | {"transformer_blocks": "disk"}
    model = loaded(tmp_path, device_map=places, offload_folder=tmp_path / "disk")
    assert model.transformer_blocks[0].attn.to_q.weight.is_meta
    assert_like(model, expected, device)
    blocks = {"offload_type": "block_level", "num_blocks_per_group": 1}
    streams = [{"offload_type": "leaf_level", "use_stream": True, "record_stream": True}]
    for offload in [
        lambda model: accelerate.cpu_offload(model, place),
        lambda model: accelerate.disk_offload(model, tmp_path / "whole", place),
        lambda model: accelerate.cpu_offload_with_hook(model, place),
        *(
            lambda model, options=options: model.enable_group_offload(place, **options)
            for options in [blocks, {"offload_type": "leaf_level"}, *streams * (device == "cuda")]
        ),
    ]:
        offload(model := loaded(tmp_path))
        for _ in range(2):
            assert_like(model, expected, device)
    model = loaded(tmp_path)
    model.enable_group_offload(place, **blocks, offload_to_disk_path=str(tmp_path / "groups"))
    for _ in range(2):
        assert_like(model, expected, device, packed=0)  # diffusers saves its memory as it is


@needs_gpu
@pytest.mark.parametrize("method", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_a_pipeline_offloads(method):
    model = quantize_model(flux(), "Q8_0")
    expected = denoised(model)
    getattr(pipeline(model), method)()
    assert_like(model, expected, "cuda")
