"""Safetensors as their writers make them: real files, and layouts from those writers' sources."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import written
from safetensors.torch import load_file, save_file
from written import assert_same_model, edit_config, edit_tensors

import fusedops
from fusedops._cli.main import main
from fusedops._formats.bit_streams import as_words
from fusedops.checkpoints import CheckpointError
from fusedops.integrations import enable

pytestmark = pytest.mark.xdist_group("hosts")
FOLDER = Path(__file__).parents[1] / "data/safetensors"
E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}


def packed_count(model):
    weights = [weight for _, weight in model.named_parameters(remove_duplicate=False)]
    return sum(len(weight.packing.weights) for weight in weights if hasattr(weight, "packing"))


@pytest.mark.filterwarnings("ignore:.*gate.weight had to be")  # MLX packs routers too
@pytest.mark.filterwarnings("error:fusedops")
@pytest.mark.parametrize("name", sorted(folder.name for folder in FOLDER.iterdir()))
def test_it_gives_the_logits_of_its_writers_model(tmp_path, device, name):
    ids, expected = map(load_file(FOLDER / name / "logits.safetensors").get, ("ids", "logits"))
    with enable("transformers", packed=True):
        model = written.load(FOLDER / name, device_map=device)
    assert packed_count(model) >= 6
    assert main(["convert", str(FOLDER / name), str(tmp_path / "out"), "--dtype=float32"]) == 0
    # AutoRound's model has its scales before they are rounded to float16.
    tolerance = 3e-3 if name.startswith("auto_round") else 2e-5
    for loaded in (model, written.load(tmp_path / "out")):
        logits = loaded(ids.to(loaded.device)).logits.cpu()
        assert (logits - expected).norm() < tolerance * expected.norm()


def gptq_layer(folder, bits, stored_zeros, /, **settings):
    """Symmetric. Returns its dense weight."""
    torch.manual_seed(0)
    codes, scales = torch.randint(2**bits, (64, 128)), torch.rand(2, 64).half()
    tensors = {"qweight": as_words(codes, bits, -1).T, "scales": scales, "qzeros": stored_zeros}
    save_file(
        {f"fc.{key}": tensor.contiguous() for key, tensor in tensors.items()},
        folder / "model.safetensors",
    )
    (folder / "config.json").write_text(json.dumps({"quantization_config": GPTQ | settings}))
    return (codes - 2 ** (bits - 1)) * scales.float().T.repeat_interleave(64, 1)


def zeros_less(bits, *words, each=0):
    true = as_words(torch.full((2, 64), 2 ** (bits - 1) - each), bits, -1)
    taken_off = torch.tensor(words or [0]).int()
    return true - taken_off.repeat(true.shape[1] // len(taken_off))


def by(version):
    return {"meta": {"quantizer": ["optimum:1.24.0", f"gptqmodel:{version}"]}}


OLD_THREE = (0x24924924, 0x92492492, 0x49249249)
WIDER = {"dynamic": {"fc": {"bits": 8}}}


@pytest.mark.parametrize(
    ("bits", "zeros", "settings"),
    [
        (3, zeros_less(3, *OLD_THREE), {"bits": 3} | by("6.0.3")),
        (3, zeros_less(3, each=1), {"bits": 3} | by("7.0.0")),
        (3, zeros_less(3, each=1), {"bits": 3}),
        (8, zeros_less(8, 0x11111111), WIDER | by("7.3.1")),
        (8, zeros_less(8, 0x01010101), WIDER | by("7.3.2")),
        (8, zeros_less(8, 0x01010101), WIDER | by("10.0.0-dev")),
        (3, zeros_less(3, 0x11111111), {"dynamic": {"fc": {"bits": 3}}} | by("5.8.0")),
        (4, zeros_less(4), {"checkpoint_format": "gptq_v2"} | by("5.8.0")),
    ],
)
def test_the_zeros_of_each_release_of_gptqmodel(tmp_path, bits, zeros, settings):
    expected = gptq_layer(tmp_path, bits, zeros, **settings)
    assert torch.equal(fusedops.checkpoints.load(tmp_path)["fc.weight"].dequantize(), expected)


@pytest.mark.parametrize(
    ("bits", "zeros", "settings"),
    [
        (4, zeros_less(4), {}),
        (4, zeros_less(4, each=1), {"checkpoint_format": "gptq_v2"}),
        (3, zeros_less(3, *OLD_THREE), {"bits": 3}),
        (8, zeros_less(8, 0x11111111), WIDER),
    ],
)
def test_symmetric_zeros_give_a_wrong_label_away(tmp_path, bits, zeros, settings):
    gptq_layer(tmp_path, bits, zeros, **settings)
    with pytest.raises(CheckpointError, match=r"fc\.qweight: .*sym is true, but not every zero"):
        fusedops.checkpoints.load(tmp_path)


def test_gptq_settings_that_are_split_between_two_files(tmp_path):
    expected = gptq_layer(tmp_path, 4, zeros_less(4), sym=False)
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    assert torch.equal(fusedops.checkpoints.load(tmp_path)["fc.weight"].dequantize(), expected)
    gptq_layer(tmp_path, 4, zeros_less(4), format="gptq")
    with pytest.raises(CheckpointError, match=r"quantize_config\.json says otherwise"):
        fusedops.checkpoints.load(tmp_path)


def test_a_layer_is_built_once_for_each_different_rule(tmp_path, monkeypatch):
    built, build = [], fusedops.PackedWeight.gptq
    monkeypatch.setattr(
        fusedops.PackedWeight, "gptq", lambda *args: built.append(1) or build(*args)
    )
    rules = {f"-:layers\\.{at}$": {} for at in range(1000)}
    gptq_layer(tmp_path, 4, zeros_less(4, each=1), dynamic=rules)
    fusedops.checkpoints.load(tmp_path)
    assert len(built) == 4
    rules = {str(at): {"group_size": at} for at in range(65)}
    gptq_layer(tmp_path, 4, zeros_less(4, each=1), dynamic=rules)
    with pytest.raises(CheckpointError, match="at most 64 different settings"):
        fusedops.checkpoints.load(tmp_path)


def rewritten(folder, model, settings, encode, endings=("_proj.weight",)):
    """`encode` gives a weight's tensors by suffix, and their values. Returns the dense model."""
    model.save_pretrained(folder)
    packed = {}

    def round_weights(tensors):
        for key in [key for key in tensors if key.endswith(endings)]:
            packed[key], values = encode(key, tensors[key])
            tensors[key] = values.contiguous()

    def pack_weights(tensors):
        for key, parts in packed.items():
            del tensors[key]
            tensors |= {key + suffix: part.contiguous() for suffix, part in parts.items()}

    edit_tensors(folder, round_weights)
    dense = type(model).from_pretrained(shutil.copytree(folder, folder / "dense"))
    edit_tensors(folder, pack_weights)
    edit_config(folder, quantization_config=settings)
    return dense


def load(folder, kind=transformers.AutoModelForCausalLM, **options):
    with enable("transformers", packed=True):
        return kind.from_pretrained(folder, dtype=torch.float32, **options)


def as_fp8(_, weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(E4M3)
    return {"": codes, "_scale": scale}, codes.float() * scale


def test_gptqmodels_fp8_divides(tmp_path):
    def encode(_, weight):
        inverse = 448 / weight.abs().amax(1)
        codes = (weight * inverse[:, None]).to(E4M3)
        return {"": codes, "_scale_inv": inverse}, codes.float() / inverse[:, None]

    settings = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
    dense = rewritten(tmp_path, written.model_of("llama"), settings, encode)
    assert_same_model(load(tmp_path), dense)


def test_fp4_in_an_fp8_checkpoint_as_transformers_decodes_it(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = torch.randint(-128, 128, (8, 32), dtype=torch.int8)
    scales = torch.randint(120, 130, (8, 2), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    save_file({"w1.weight": codes, "w1.scale": scales}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    assert torch.equal(fusedops.checkpoints.load(tmp_path)["w1.weight"].dequantize(), expected)


def one_scale(_, stack):
    parts, values = as_fp8(_, stack)
    return {"": parts[""], "_weight_scale": parts["_scale"], "_input_scale": torch.ones(())}, values


def scale_per_output(_, stack):
    scales = stack.abs().amax(1, keepdim=True) / 448
    codes = (stack / scales).to(E4M3)
    return {"": codes, "_weight_scale": scales}, codes.float() * scales


def as_nvfp4(_, stack):
    experts, inputs, outputs = stack.shape
    codes = torch.randint(16, stack.shape, dtype=torch.uint8)
    scales, outer = (torch.rand(experts, inputs // 16, outputs) + 1).to(E4M3), torch.tensor(0.03)
    parts = {"": codes[:, ::2] | codes[:, 1::2] << 4, "_weight_scale": scales}
    values = E2M1[codes.long()] * scales.float().repeat_interleave(16, 1) * outer
    return parts | {"_weight_scale_2": outer}, values


STACKS = ("experts.gate_up_proj", "experts.down_proj")


@pytest.mark.filterwarnings("error:fusedops")
@pytest.mark.parametrize("encode", [one_scale, scale_per_output, as_nvfp4])
@pytest.mark.parametrize("architecture", ["llama4_text", "gpt_oss"])
def test_modelopts_stacks_are_in_by_out(tmp_path, device, architecture, encode):
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4" if encode is as_nvfp4 else "FP8"}
    dense = rewritten(tmp_path, written.model_of(architecture), settings, encode, STACKS)
    model = load(tmp_path, device_map=device)
    assert packed_count(model) == 4
    assert_same_model(model, dense)


@pytest.mark.filterwarnings("error:fusedops")
def test_qwen3_vls_fp8_stacks_are_in_by_out(tmp_path):
    text = written.CONFIGS["qwen3_moe"] | {"moe_intermediate_size": 96}
    text["rope_parameters"] = {"rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    original = transformers.Qwen3VLMoeForConditionalGeneration(config)

    def encode(key, stack):
        stack = stack if stack.shape == original.get_parameter(key).mT.shape else stack.mT
        scales = torch.rand(4, stack.shape[1] // 32, stack.shape[2] // 16) / 64 + 1 / 64
        spread = scales.repeat_interleave(32, 1).repeat_interleave(16, 2)
        codes = (stack / spread).to(E4M3)
        return {"": codes, "_scale_inv": scales}, codes.float() * spread

    settings = {"quant_method": "fp8", "weight_block_size": [32, 16]}
    dense = rewritten(tmp_path, original, settings, encode, STACKS)
    model = load(tmp_path, transformers.AutoModelForImageTextToText)
    assert packed_count(model) == 4
    assert_same_model(model, dense)


def test_a_parameter_that_is_named_like_a_scale(tmp_path):
    original = written.model_of("gemma3n_text")
    for layer in original.model.layers:
        layer.altup.correct_output_scale.data.normal_()
    dense = rewritten(tmp_path, original, {"quant_method": "fp8"}, as_fp8)
    assert main(["convert", str(tmp_path), str(tmp_path / "out"), "--dtype=float32"]) == 0
    for model in (load(tmp_path), written.load(tmp_path / "out")):
        assert_same_model(model, dense)


def test_a_layer_with_one_output(tmp_path):
    config = written.model_of("llama", num_labels=1).config
    model = transformers.LlamaForSequenceClassification(config).eval()
    fusedops.nn.quantize_model(model, "Q8_0").save_pretrained(tmp_path)
    again = load(tmp_path, type(model))
    assert again.score.packed_weight.shape == (1, 64)
    assert_same_model(again, model)


def test_a_side_file_alone_is_measured_packed_for_a_device_map(tmp_path):
    dense = rewritten(tmp_path, written.model_of("llama", num_hidden_layers=8), None, as_fp8)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    room = {"cpu": sum(parameter.nbytes for parameter in dense.parameters()) * 2 // 3}
    model = load(tmp_path, device_map="auto", max_memory=room, offload_folder=tmp_path / "disk")
    assert not any(tensor.is_meta for tensor in [*model.parameters(), *model.buffers()])
    assert_same_model(model, dense)


@pytest.mark.parametrize("is_pickle", [False, True])
def test_a_dense_model_beside_a_stale_side_file(tmp_path, is_pickle):
    dense = written.model_of("llama")
    dense.save_pretrained(tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ))
    if is_pickle:
        torch.save(dense.state_dict(), tmp_path / "pytorch_model.bin")
        (tmp_path / "model.safetensors").unlink()
    model = load(tmp_path)
    assert not getattr(model, "is_quantized", False)
    assert_same_model(model, dense)


@pytest.mark.parametrize("has_side_file", [False, True])
def test_a_gptq_pickle_is_refused(tmp_path, has_side_file):
    written.gptq(tmp_path, "llama")
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    edit_config(tmp_path, quantization_config=None)
    if has_side_file:
        (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ))
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin: pickles are not read"):
        load(tmp_path)


def test_the_hosts_config_classes(tmp_path):
    dense = written.mxfp4(tmp_path / "mxfp4")
    model = load(tmp_path / "mxfp4", quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert not packed_count(model)
    assert_same_model(model, dense)
    assert packed_count(load(tmp_path / "mxfp4", quantization_config=transformers.Mxfp4Config()))

    dense = written.gptq(tmp_path / "gptq", "llama")
    model = load(tmp_path / "gptq", quantization_config=transformers.GPTQConfig(bits=4))
    assert packed_count(model) == 14
    assert_same_model(model, dense)
    with pytest.raises(ValueError, match="is for mxfp4, but the checkpoint is gptq"):
        load(tmp_path / "gptq", quantization_config=transformers.Mxfp4Config())


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_local_experts"])
def test_an_absurd_count_in_a_config(tmp_path, key):
    written.awq(tmp_path, "mixtral")
    edit_config(tmp_path, **{key: 2**31})
    for read in (load, fusedops.checkpoints.load):
        with pytest.raises(CheckpointError, match=f"{key}: it is {2**31}, but the limit is"):
            read(tmp_path)
