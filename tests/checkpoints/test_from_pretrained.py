"""transformers' `from_pretrained`, with weights that stay packed."""

import copy
import shutil
import warnings

import gguf
import gguf_files
import numpy as np
import pytest
import torch
import transformers
import written
from backends import errors_of, run_python, start_python
from products import assert_no_reference
from safetensors.torch import load_file
from written import IDS, assert_same_model, edit_config, edit_tensors, logits

import fusedops
from fusedops._parameter.tensor import PackedTensor
from fusedops.checkpoints import CheckpointError
from fusedops.integrations import enable
from fusedops.nn import dequantize_model

pytestmark = pytest.mark.xdist_group("hosts")
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
INT4 = {"format": "pack-quantized", "num_bits": 4, "strategy": "group", "group_size": 32}

# The writer, its arguments, and how many packed weights the model then has.
CASES = {
    "nf4": (written.bitsandbytes, "llama", NF4, 14),
    "fp4_gpt2": (written.bitsandbytes, "gpt2", {"load_in_4bit": True}, 8),
    "awq_falcon": (written.awq, "falcon", {}, 4),
    "llm_int8": (written.bitsandbytes, "gemma3_text", {"load_in_8bit": True}, 14),
    "gptq": (written.gptq, "llama", {}, 14),
    "gptq3": (written.gptq, "llama", {"bits": 3}, 14),
    "gptq8_v2": (written.gptq, "llama", {"bits": 8, "checkpoint_format": "gptq_v2"}, 14),
    "gptq_desc_act_experts": (written.gptq, "mixtral", {"desc_act": True}, 14),
    "awq_experts": (written.awq, "qwen3_moe", {}, 14),
    "fp8": (written.fp8, "llama", {"block": (32, 32)}, 14),
    "fp8_experts": (written.fp8, "qwen3_moe", {}, 14),
    "int4_experts": (written.compressed_tensors, "qwen3_moe", INT4 | {"symmetric": False}, 14),
    "modelopt_experts": (written.modelopt, "mixtral", {}, 14),
    "mxfp4": (written.mxfp4, "gpt_oss", {}, 4),
    "gguf": (written.gguf_file, "llama", {}, 16),
    "gguf_gpt2": (written.gguf_file, "gpt2", {}, 10),
    "gguf_gemma": (written.gguf_file, "gemma2", {}, 16),
    "gguf_experts": (written.gguf_file, "qwen3moe", {}, 16),
}


def load(folder, **options):
    options |= {"gguf_file": "model.gguf"} if (folder / "model.gguf").exists() else {}
    with enable("transformers", packed=True), warnings.catch_warnings():
        warnings.filterwarnings("error", "fusedops")
        return written.load(folder, **options)


def packed_weights(model):
    """Tied ones count twice."""
    weights = (weight for _, weight in model.named_parameters(remove_duplicate=False))
    return [weight for weight in weights if isinstance(weight, PackedTensor)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    found = {}

    def of(case):
        if case not in found:
            folder, (write, architecture, options, _) = tmp_path_factory.mktemp(case), CASES[case]
            found[case] = folder, write(folder, architecture, **options)
        return found[case]

    return of


@pytest.mark.parametrize("case", CASES)
def test_it_stays_packed_and_survives_saving(checkpoint, tmp_path, device, case):
    folder, dense = checkpoint(case)
    model = load(folder, device_map=device)
    ran = fusedops.explain(logits, model)
    assert sum(len(w.packing.weights) for w in packed_weights(model)) == CASES[case][-1]
    if device == "cpu":  # on a GPU, float32 dequantizes
        assert (
            sum(name.startswith(("linear", "embedding")) for _, name in ran.kernels)
            >= CASES[case][-1] - 1
        )
    assert len(ran.kernels) >= CASES[case][-1]
    assert_no_reference(ran, device)
    assert_same_model(model, dense)

    model.save_pretrained(tmp_path / "packed", max_shard_size="30KB")
    again = load(tmp_path / "packed", device_map=device)
    assert torch.equal(logits(again), ran.result)
    with pytest.raises(ValueError, match="no `quant_method`"):
        written.load(tmp_path / "packed")
    torch.save(model, tmp_path / "model.pt")
    for copied in (copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert torch.equal(logits(copied), ran.result)

    assert not packed_weights(dequantize_model(again))
    again.save_pretrained(tmp_path / "dense")
    assert_same_model(written.load(tmp_path / "dense"), dense)


# The blocks of fp8_experts are ragged, so a GPU dequantizes them.
@pytest.mark.parametrize("case", [case for case in CASES if case != "fp8_experts"])
def test_in_bfloat16_every_product_is_fused(checkpoint, device, case):
    folder, dense = checkpoint(case)
    ran = fusedops.explain(logits, load(folder, device_map=device, dtype=torch.bfloat16))
    assert "reference" not in dict(ran.kernels)
    assert sum(name.startswith("linear") for _, name in ran.kernels) >= CASES[case][-1] - 2
    assert (ran.result - logits(dense)).norm() <= 0.1 * logits(dense).norm()


@pytest.mark.parametrize("case", CASES)
def test_convert_writes_what_stock_transformers_opens(checkpoint, tmp_path, case):
    from fusedops._cli.main import main

    folder, dense = checkpoint(case)
    load(folder).save_pretrained(tmp_path / "packed")
    for source in (folder, tmp_path / "packed"):
        arguments = ["--dtype=float32", "--shard-size=0.1", "--overwrite"]
        assert main(["convert", str(source), str(tmp_path / "out"), *arguments]) == 0
        assert len([*tmp_path.glob("out/*.safetensors")]) > 2
        assert_same_model(written.load(tmp_path / "out"), dense)
        if case == "gguf" and source == folder:
            tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
            assert tokenizer.tokenize("abc") == ["ab", "c"]


@pytest.mark.parametrize(
    "case", ["gptq", "awq_experts", "fp8", "mxfp4", "modelopt_experts", "gguf"]
)
def test_without_packed_the_model_is_dense(checkpoint, tmp_path, monkeypatch, case):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # `explain` sees one thread
    monkeypatch.setattr(
        torch.accelerator, "is_available", lambda: False
    )  # or the host may keep FP8
    folder, dense = checkpoint(case)
    options = {"gguf_file": "model.gguf"} if case == "gguf" else {}
    with enable("transformers"):
        ran = fusedops.explain(written.load, folder, **options)
    assert len(ran.kernels) >= CASES[case][-1] - 1 and not packed_weights(ran.result)
    assert all(parameter.requires_grad for parameter in ran.result.half().parameters())
    ran.result.save_pretrained(tmp_path)
    assert_same_model(written.load(tmp_path), dense, 5e-3)


def test_without_packed_another_library_keeps_its_checkpoints(checkpoint):
    with enable("transformers"):
        model = written.load(checkpoint("nf4")[0], device_map="cpu")
    assert model.quantization_method == "bitsandbytes"


def test_gguf_config_asks_for_a_dense_model(checkpoint):
    folder, dense = checkpoint("gguf")
    model = load(folder, quantization_config=transformers.GgufConfig(dequantize=True))
    assert not packed_weights(model)
    assert_same_model(model, dense)


@pytest.mark.parametrize("case", ["gguf", "gguf_experts", "gptq", "modelopt_experts"])
@pytest.mark.parametrize("packed", [True, False])
def test_a_model_outlives_its_file(checkpoint, tmp_path, case, packed):
    folder, dense = checkpoint(case)
    options = {"gguf_file": "model.gguf"} if "gguf" in case else {}
    with enable("transformers", packed=packed):
        model = written.load(shutil.copytree(folder, tmp_path / "copy"), **options)
    for file in tmp_path.glob("copy/model.*"):
        file.write_bytes(bytes(file.stat().st_size))
    assert_same_model(model, dense)


def test_loading_takes_little_more_memory_than_the_file(tmp_path):
    def blocks(*shape):
        return np.ones(
            (*shape[:-1], shape[-1] // 32 * 34), np.uint8
        ), gguf.GGMLQuantizationType.Q8_0

    keys, tensors = gguf_files.read("gpt_oss")
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("blk.1")}
    tensors |= {f"blk.0.ffn_{part}_exps.weight": blocks(3, 32768, 32) for part in ("gate", "up")}
    tensors |= {f"blk.0.ffn_{part}_exps.bias": np.ones((3, 32768)) for part in ("gate", "up")}
    tensors["blk.0.ffn_down_exps.weight"] = blocks(3, 32, 32768)
    layers = {
        name.replace("blk.0", f"blk.{at}"): tensor
        for at in range(24)
        for name, tensor in tensors.items()
    }
    file = gguf_files.write(tmp_path / "large.gguf", keys | {"gpt-oss.block_count": 24}, layers)
    program = """
import re, sys, fusedops, transformers
size = lambda name: int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
fusedops.integrations.enable("transformers", packed=True)
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], gguf_file="gpt_oss.gguf")
before = size("VmRSS")
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2], gguf_file="large.gguf")
print(size("VmHWM") - before)
"""
    kilobytes = int(run_python(program, gguf_files.FOLDER, tmp_path).split()[-1])
    assert 0.9 < kilobytes * 1024 / file.stat().st_size < 1.2


def test_a_split_gguf_file_with_its_head_in_a_later_part(checkpoint, tmp_path):
    written.write_gguf(tmp_path / "m.gguf", "qwen3moe", split_max_tensors=2)
    model = load(tmp_path, gguf_file=sorted(tmp_path.iterdir())[0].name)
    assert not model.config.tie_word_embeddings
    assert_same_model(model, checkpoint("gguf_experts")[1])


def test_a_tied_head_stays_tied(checkpoint, tmp_path):
    model = load(checkpoint("gguf_gemma")[0])
    model.save_pretrained(tmp_path)
    assert "lm_head.weight_data" not in load_file(tmp_path / "model.safetensors")
    for candidate in (model, load(tmp_path), load(tmp_path).to("meta")):
        candidate.tie_weights()
        assert candidate.lm_head.weight_data is candidate.model.embed_tokens.weight_data
    dequantize_model(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert type(model.model.embed_tokens) is type(checkpoint("gguf_gemma")[1].model.embed_tokens)


def test_saving_over_the_mapped_files(checkpoint, tmp_path):
    folder, dense = checkpoint("gptq")
    load(folder).save_pretrained(tmp_path)
    model = load(tmp_path)
    model.save_pretrained(tmp_path)
    for candidate in (model, load(tmp_path)):
        assert_same_model(candidate, dense)


@pytest.mark.parametrize("case", ["nf4", "fp8_experts", "gguf_gemma"])
def test_offloading(checkpoint, tmp_path, device, case):
    folder, dense = checkpoint(case)
    names = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(names, 0 if device == "cuda" else "cpu") | {"model.layers.1": "disk"}
    model = load(folder, device_map=places, offload_folder=tmp_path / "off")
    for _ in range(2):
        assert_same_model(model, dense)
        assert {weight.is_meta for weight in packed_weights(model.model.layers[1])} == {True}
    model.save_pretrained(tmp_path / "saved")
    assert_same_model(load(tmp_path / "saved"), dense)


def test_a_device_map_counts_packed_sizes(checkpoint, tmp_path):
    folder, dense = checkpoint("gguf")
    half = sum(parameter.nbytes for parameter in dense.parameters()) // 2
    model = load(folder, device_map="auto", max_memory={"cpu": half}, offload_folder=tmp_path)
    assert not any(weight.is_meta for weight in model.parameters())


@pytest.mark.parametrize("case", ["nf4", "awq_experts", "gguf"])
def test_sixteen_bits(checkpoint, device, case):
    folder, dense = checkpoint(case)
    model, wide = load(folder, dtype=torch.bfloat16, device_map=device), load(folder)
    assert (
        {parameter.dtype for parameter in model.parameters()} == {model.dtype} == {torch.bfloat16}
    )
    for weight, other in zip(packed_weights(model), packed_weights(wide), strict=True):
        assert torch.equal(weight.cpu(), other.bfloat16())
    assert_same_model(model, dense, 0.1)


@pytest.mark.parametrize("case", ["gguf_gemma", "int4_experts"])
def test_generate_compiled_with_a_static_cache(checkpoint, device, case):
    folder, dense = checkpoint(case)
    options = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": "static"}
    model = load(folder, device_map=device)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    ran = fusedops.explain(model.generate, IDS.to(device), disable_compile=True, **options)
    assert len(ran.kernels) >= 4 * CASES[case][-1]
    assert ran.result.tolist() == dense.generate(IDS, **options).tolist()


def test_pipeline(checkpoint):
    folder, dense = checkpoint("gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, gguf_file="model.gguf")
    texts = [
        transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")(
            "abc", max_new_tokens=4, do_sample=False
        )
        for model in (load(folder), dense)
    ]
    assert texts[0] == texts[1]


def test_a_process_without_fusedops_gets_an_error(tmp_path):
    fusedops.nn.quantize_model(written.model_of("llama")).save_pretrained(tmp_path)
    program = "import sys, transformers as t; t.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    errors = errors_of(start_python(program, tmp_path))
    assert "no `quant_method`" in errors and "ValueError" in errors


@pytest.mark.parametrize("architecture", ["gpt2", "gemma3_text", "qwen3_moe", "gpt_oss"])
def test_quantize_model_round_trips(tmp_path, architecture):
    dense, model = written.model_of(architecture), written.model_of(architecture)
    fusedops.nn.quantize_model(model, group_size=32, experts=True, embeddings=True)
    assert sum(tensor.nbytes for tensor in model.state_dict().values()) < 0.45 * sum(
        tensor.nbytes for tensor in dense.state_dict().values()
    )
    assert_same_model(model, dense, 0.1)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_a_folder_that_the_first_release_saved(tmp_path):
    """It had a plain state dict, and no word of fusedops in its config."""
    model = fusedops.nn.quantize_model(written.model_of("llama"))
    model.save_pretrained(tmp_path)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    edit_tensors(tmp_path, lambda tensors: (tensors.clear(), tensors.update(model.state_dict())))
    edit_config(tmp_path, quantization_config=None)
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_a_new_head_is_initialised(checkpoint):
    with enable("transformers", packed=True):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            checkpoint("gptq")[0]
        )
    assert len(packed_weights(model)) == 14
    assert model(IDS).logits.isfinite().all()


def test_a_weight_that_cannot_stay_packed_is_reported(tmp_path):
    def pack_router(tensors):
        key = "model.layers.0.mlp.gate.weight"
        tensors[key], tensors[key + "_scale_inv"] = (
            tensors[key].to(torch.float8_e4m3fn),
            torch.full((1, 2), 2.0),
        )
        dense.get_parameter(key).data = 2 * tensors[key].float()

    dense = written.fp8(tmp_path, "qwen3_moe")
    edit_tensors(tmp_path, pack_router)
    with (
        enable("transformers", packed=True),
        pytest.warns(UserWarning, match="0.mlp.gate.weight had to be dequantized"),
    ):
        assert_same_model(written.load(tmp_path), dense)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"num_hidden_layers": 3},
            r"model\.safetensors: model\.layers\.2\..*the checkpoint lacks it",
        ),
        (
            {"intermediate_size": 96},
            r"gate_proj\.weight: its shape is \[128, 64\], but the config needs \[96, 64\]",
        ),
        (
            {"quantization_config": {"quant_method": "unheard_of"}},
            'quant_method: it is "unheard_of"',
        ),
        ({"quantization_config": None}, "no quantization_config"),
    ],
)
def test_a_config_that_contradicts_the_tensors(tmp_path, changes, message):
    written.awq(tmp_path, "llama")
    edit_config(tmp_path, **changes)
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)


def test_a_method_in_capitals(tmp_path):
    dense = written.awq(tmp_path, "llama")
    edit_config(tmp_path, quantization_config={"quant_method": "AWQ", "group_size": 32, "new": 1})
    assert_same_model(load(tmp_path), dense)


def test_an_index_that_points_outside_its_folder(checkpoint, tmp_path):
    folder, index = tmp_path / "model", tmp_path / "model/model.safetensors.index.json"
    load(checkpoint("gptq")[0]).save_pretrained(folder, max_shard_size="50KB")
    index.write_text(index.read_text().replace('"model-00002', '"../model/model-00002'))
    with pytest.raises(ValueError, match=r"index\.json.*\.\./model/model-00002"):
        load(folder)


def test_other_loads_are_left_to_transformers(tmp_path):
    dense = written.model_of("llama")
    dense.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(dense))
    model = load(
        tmp_path, quantization_config=transformers.BitsAndBytesConfig(**NF4), device_map="cpu"
    )
    assert model.quantization_method == "bitsandbytes"
