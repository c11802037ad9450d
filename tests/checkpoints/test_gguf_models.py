"""GGUF files from llama.cpp's converter, against the models that they were made from."""

import copy
import re
import shutil
from pathlib import Path

import gguf_files
import numpy as np
import pytest
import torch
import transformers
from backends import needs_tested_transformers
from gguf_files import NAMES, changed, error, load, logits

import fusedops
from fusedops._cli.main import main
from fusedops._parameter import products
from fusedops.checkpoints import CheckpointError
from fusedops.checkpoints._gguf.architectures import ARCHITECTURES
from fusedops.integrations import enable

pytestmark = pytest.mark.xdist_group("hosts")
# Those whose weights are laid out in a way of their own.
UNUSUAL = ["deepseek_v3", "gemma4_experts", "gpt_oss", "llama4", "llama_3_1", "qwen3_5", "t5"]
SOME = [name if name in UNUSUAL else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]


def stock_model(folder, name):
    return gguf_files.auto_class(name).from_pretrained(folder, attn_implementation="eager")


# transformers 5.17 scales the input of UMT5's head, wrongly, from any checkpoint.
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[needs_tested_transformers] * (name == "umt5")) for name in NAMES],
)
def test_it_stays_packed_and_gives_its_models_logits(device, name):
    model = load(name, device_map=device)
    assert error(model, name) < 2e-5
    tensors = fusedops.checkpoints.load(gguf_files.FOLDER / f"{name}.gguf")
    packed = sum(
        weight.nbytes
        for key, weight in tensors.items()
        if isinstance(weight, fusedops.PackedWeight) and not re.search("attn_[kv]_b", key)
    )
    packings = [weight.packing for weight in model.parameters() if hasattr(weight, "packing")]
    assert sum(part.nbytes for packing in packings for part in packing.weights) == packed


@pytest.mark.parametrize("name", SOME)
def test_dense_loading_saving_and_converting(tmp_path, name):
    dense, model = load(name, packed=False), load(name)
    assert not any("weight_data" in key for key in dense.state_dict())
    assert "quantization_config" not in dense.config.to_dict()
    dense.save_pretrained(tmp_path / "dense")
    model.save_pretrained(tmp_path / "packed")
    with enable("transformers", packed=True):
        again = stock_model(tmp_path / "packed", name)
    assert again.state_dict().keys() == model.state_dict().keys()
    for source in (gguf_files.FOLDER / f"{name}.gguf", tmp_path / "packed"):
        assert (
            main(["convert", str(source), str(tmp_path / "out"), "--dtype=float32", "--overwrite"])
            == 0
        )
        assert error(stock_model(tmp_path / "out", name), name) < 2e-5
    unpacked = fusedops.nn.dequantize_model(copy.deepcopy(model))
    assert unpacked.state_dict().keys() == dense.state_dict().keys()
    for loaded in (dense, stock_model(tmp_path / "dense", name), again, unpacked):
        assert error(loaded, name) < 2e-5


def test_the_docs_list_the_architectures_and_each_has_a_sample():
    page = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text()
    table = page[page.index("| Models | `general.architecture`") :].split("\n\n")[0]
    assert {*re.findall(r"`([\w-]+)`", table)} == ARCHITECTURES.keys()
    sampled = {gguf_files.read(name)[0]["general.architecture"] for name in NAMES}
    assert sampled == ARCHITECTURES.keys() - {"t5encoder"}


def test_an_encoder_alone(tmp_path):
    keys, tensors = gguf_files.read("umt5")
    keys = {re.sub(r"^t5\.", "t5encoder.", key): value for key, value in keys.items()}
    tensors = {
        name: tensor for name, tensor in tensors.items() if not name.startswith(("dec", "output"))
    }
    gguf_files.write(tmp_path / "m.gguf", keys | {"general.architecture": "t5encoder"}, tensors)
    with enable("transformers", packed=True):
        config = transformers.AutoConfig.from_pretrained(tmp_path, gguf_file="m.gguf")
        encoder = transformers.UMT5EncoderModel.from_pretrained(
            tmp_path, gguf_file="m.gguf", dtype=torch.float32
        )
    assert config.architectures == ["UMT5EncoderModel"]
    ids = gguf_files.EXPECTED["ids"]
    torch.testing.assert_close(encoder(ids)[0], load("umt5").encoder(ids)[0], atol=1e-4, rtol=1e-4)


def test_llama_3s_divisors_become_its_settings_so_that_it_is_replayed():
    model = load("llama_3_1", attn_implementation="sdpa")
    assert model.config.rope_parameters["rope_type"] == "llama3"
    ids = gguf_files.EXPECTED["ids"][:, :4]
    assert fusedops.explain(model.generate, ids, max_new_tokens=6, min_new_tokens=6).replayed == 5


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemma_at_27b_scales_queries_by_width_over_heads(tmp_path, name, layers):
    changed(tmp_path, name, {f"{name}.block_count": layers})
    with enable("transformers"):
        config = transformers.AutoConfig.from_pretrained(tmp_path, gguf_file=f"{name}.gguf")
    assert (config.query_pre_attn_scalar, config.head_dim) == (8, 16)


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5"])
def test_a_layer_in_several_types_or_another_order_stays_packed(tmp_path, device, name):
    key = "blk.0.attn_gate.weight" if name == "qwen3_next" else "blk.0.ssm_out.weight"
    file = changed(tmp_path, name, tensors={key: gguf_files.requantized(name, key, "Q4_0")})
    model, expected = load(file, device_map=device), logits(load(file, packed=False))
    model.save_pretrained(tmp_path / "saved")
    with enable("transformers", packed=True):
        again = stock_model(tmp_path / "saved", name)
    for loaded in (model, again):
        names = ("linear_attn.in_proj_q", "out_proj")
        sizes = [
            w.element_size() for key, w in loaded.named_parameters() if any(n in key for n in names)
        ]
        assert sizes and max(sizes) < 2
        torch.testing.assert_close(logits(loaded), expected, atol=1e-4, rtol=1e-4)
    ids, options = (
        gguf_files.EXPECTED["ids"][:, :4].to(device),
        {"max_new_tokens": 6, "min_new_tokens": 6},
    )
    ran = fusedops.explain(model.generate, ids, **options)
    assert ran.replayed == 5, ran.not_replayed
    assert torch.equal(ran.result, model.generate(ids, disable_compile=True, **options))


def test_an_adapter_goes_on_a_reordered_layer_as_on_a_dense_one():
    import peft

    results = []
    for packed in (True, False):
        torch.manual_seed(0)
        settings = peft.LoraConfig(target_modules=["out_proj"], init_lora_weights=False)
        model = load("qwen3_5", packed)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, settings)
        results += [logits(model), logits(model.merge_and_unload())]
    for result in results[:-1]:
        torch.testing.assert_close(result, results[-1], atol=1e-4, rtol=1e-4)


def test_llama_4_reads_only_the_chosen_experts(monkeypatch):
    model, seen = load("llama4"), []

    def noting_ids(op, x, weight, part, *rest, call=products._call):
        seen.extend(rest[:1] * (op is torch.ops.fusedops.linear_experts.default))
        return call(op, x, weight, part, *rest)

    monkeypatch.setattr(products, "_call", noting_ids)
    logits(model)
    assert int((seen[0] >= 0).sum()) == 2 * 48 and seen[0].numel() == 3 * 48


@pytest.mark.parametrize(
    ("name", "keys", "tensors"),
    [
        ("qwen3", {"qwen3.pooling_type": 3, "my.note": "hello", "general.url": "x"}, {}),
        ("qwen3_moe", {"qwen3moe.expert_feed_forward_length": None}, {}),
        ("llama_linear", {"llama.rope.scaling.factor": None, "llama.rope.scale_linear": 4.0}, {}),
        ("glm4_moe", {}, {"blk.2.nextn.enorm.weight": np.ones(32)}),
        ("gemma4_e2b", {}, {"blk.3.attn_k_norm.weight": np.ones(32)}),
    ],
)
def test_what_does_not_bear_on_the_result(tmp_path, name, keys, tensors):
    assert error(load(changed(tmp_path, name, keys, tensors)), name) < 2e-5


def test_biases_for_only_q_k_and_v(tmp_path):
    bias = "blk.0.attn_output.bias"
    without = logits(load(changed(tmp_path, "llama_linear", tensors={bias: None})))
    zeros = logits(load(changed(tmp_path, "llama_linear", tensors={bias: np.zeros(32)})))
    assert torch.equal(without, zeros)


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("qwen3", {"general.architecture": "grok"}, {}, "general.architecture: it is grok"),
        ("qwen3", {"general.type": "adapter"}, {}, "general.type: it is adapter"),
        ("qwen3", {"qwen3.attention.clamp_kqv": 8.0}, {}, "clamp_kqv: fusedops cannot apply"),
        ("qwen3", {"prism.hadamard.version": 1}, {}, "prism.hadamard.version: fusedops cannot"),
        ("qwen3", {"qwen3.attention.causal": False}, {}, "attention.causal: it is False"),
        ("qwen3", {"qwen3.rope.dimension_count": 8}, {}, "dimension_count: it is 8"),
        ("qwen3", {"qwen3.rope.scaling.type": "ntk"}, {}, "scaling.type: it is ntk"),
        ("qwen3", {"qwen3.rope.freq_base": float("nan")}, {}, "freq_base: it is nan"),
        ("qwen3", {"qwen3.embedding_length": None}, {}, "embedding_length: it is missing"),
        ("qwen3", {"qwen3.block_count": 2**31}, {}, "block_count: .* from 1 to 1024"),
        ("qwen3", {"qwen3.block_count": 2}, {}, r"layers\.1\..* the checkpoint lacks it"),
        ("qwen3", {"qwen3.attention.head_count_kv": 4}, {}, "k_proj.weight: its shape"),
        ("olmo3", {"olmo2.attention.head_count_kv": [2, 2, 1, 2]}, {}, "must be one integer"),
        ("mixtral", {"llama.expert_weights_scale": 2.0}, {}, "expert_weights_scale: fusedops"),
        ("mixtral", {}, {"blk.0.ffn_up_exps.weight": None}, "ffn_gate_exps.weight: llama has no"),
        ("glm4", {"glm4.rope.dimension_sections": [2, 1, 1, 0]}, {}, "dimension_sections"),
        ("deepseek_v2", {"deepseek2.expert_weights_norm": True}, {}, "weights_norm: it is True"),
        ("qwen3", {}, {"blk.0.attn_q.scale": np.ones(1)}, "blk.0.attn_q.scale: qwen3 has no place"),
        ("qwen3", {}, {"blk.1.attn_norm.weight": np.ones(32)}, "blk.1.attn_norm.weight: qwen3"),
        ("qwen3", {}, {"blk.0.ffn_up.bias": np.ones(64)}, "up_proj.bias: .* has no use"),
        ("qwen3", {}, {"output.bias": np.ones(32)}, "lm_head.bias: .* has no use"),
        ("qwen2", {}, {"rope_freqs.weight": np.ones(4)}, "rope_freqs.weight: qwen2 has no place"),
        ("llama_3_1", {}, {"rope_freqs.weight": np.ones(3)}, "must have 8 positive numbers"),
        ("llama_3_1", {}, {"blk.0.attn_q.weight": np.ones((3, 32))}, "blk.0: attn_q.weight has"),
        ("glm4_moe", {}, {"blk.1.exp_probs_b.bias": None}, "e_score_correction_bias: the config"),
    ],
)
def test_what_is_refused_by_name(tmp_path, capsys, name, keys, tensors, message):
    file = changed(tmp_path, name, keys, tensors)
    with pytest.raises(CheckpointError, match=rf"{name}\.gguf: .*{message}"):
        load(file)
    assert main(["convert", str(file), str(tmp_path / "out")]) == 1
    assert re.search(message, capsys.readouterr().err) and [*tmp_path.iterdir()] == [file]


def test_another_class_may_leave_out_the_head():
    with enable("transformers", packed=True):
        source = {"gguf_file": "qwen3.gguf", "dtype": torch.float32}
        base = transformers.AutoModel.from_pretrained(gguf_files.FOLDER, **source)
    ids = gguf_files.EXPECTED["ids"]
    torch.testing.assert_close(base(ids)[0], load("qwen3").model(ids)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("part", [0, 1, -1])
def test_any_part_of_a_split_file_whose_first_has_no_tensors(tmp_path, part):
    changed(tmp_path, "llama_3_1", split_max_tensors=5, small_first_shard=True)
    file = sorted(tmp_path.iterdir())[part]
    assert error(load(file), "llama_3_1") < 2e-5
    with enable("transformers"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, gguf_file=file.name)
    assert tokenizer.tokenize("abe") == ["ab", "e"]


def test_all_parts_come_from_the_hub(tmp_path, monkeypatch):
    """A folder stands in for the Hub."""
    (hub := tmp_path / "hub/Q8_0").mkdir(parents=True)
    changed(hub, "llama_3_1", split_max_tensors=5, small_first_shard=True)

    def download(path_or_repo_id, filenames, **_):
        (tmp_path / "cache/Q8_0").mkdir(parents=True, exist_ok=True)
        there = [file for file in filenames if (tmp_path / "hub" / file).exists()]
        return [
            str(shutil.copy(tmp_path / "hub" / file, tmp_path / "cache" / file)) for file in there
        ] or None

    monkeypatch.setattr(transformers.utils.hub, "cached_files", download)
    source = {"gguf_file": f"Q8_0/{sorted(hub.iterdir())[1].name}", "local_files_only": True}
    with enable("transformers", packed=True):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "some/model", dtype=torch.float32, **source
        )
    assert error(model, "llama_3_1") < 2e-5


def test_a_pipeline_from_a_files_name():
    source = {"gguf_file": "qwen3.gguf"}
    with enable("transformers", packed=True):
        pipe = transformers.pipeline("text-generation", str(gguf_files.FOLDER), model_kwargs=source)
    assert pipe("abc", max_new_tokens=2)[0]["generated_text"].startswith("abc")


def test_loading_in_inference_mode():
    with torch.inference_mode():
        assert error(load("gpt_oss"), "gpt_oss") < 2e-5


def test_modules_that_the_model_keeps_in_float32():
    model, wide = load("t5_gated", dtype=torch.float16), load("t5_gated")
    layer = model.encoder.block[0].layer[1].DenseReluDense
    assert (layer.wo.weight.dtype, layer.wi_0.weight.dtype) == (torch.float32, torch.float16)
    assert (logits(model) - logits(wide)).norm() < 0.05 * logits(wide).norm()
    names = ("model.layers.1.mlp.gate.e_score_correction_bias", "model.layers.1.mlp.gate.weight")
    narrow, exact = (
        load("glm4_moe", dtype=torch.bfloat16).state_dict(),
        load("glm4_moe").state_dict(),
    )
    assert torch.equal(narrow[names[0]], exact[names[0]])
