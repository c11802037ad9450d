"""`quantize_model` on transformers' models, and PEFT on the result."""

import copy
import warnings

import pytest
import torch
import written
from torch import nn
from written import IDS, assert_same_model, logits, model_of

import fusedops
from fusedops.integrations import enable
from fusedops.nn import QuantizedLinear, dequantize_model, quantize_model

pytestmark = pytest.mark.xdist_group("hosts")


def with_lora(model, **options):
    import peft

    torch.manual_seed(1)
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options))


def only_warning_of(model, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quantize_model(model, **options)
    assert len(caught) <= 1 and all(warning.filename == __file__ for warning in caught)
    return "".join(str(warning.message) for warning in caught)


def test_one_warning_says_what_stays_dense():
    assert only_warning_of(model_of("llama"), skip="lm_head") == ""
    warning = only_warning_of(model_of("qwen3_moe", tie_word_embeddings=True), skip=["*.dwon_proj"])
    for part in (
        "1.mlp.experts left dense",
        "experts=True",
        "lm_head left dense",
        "embeddings=True",
        "'*.dwon_proj'",
    ):
        assert part in warning


def test_hooks_are_kept_and_a_replaced_forward_stays_dense():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.ones(8)
    plain = model[0].forward
    model[0].forward = lambda x: 10 * plain(x)
    model[1].register_forward_hook(lambda _, __, result: -result)
    expected = model(x)
    assert "0 left dense (forward was replaced)" in only_warning_of(model)
    assert [type(layer) for layer in model] == [nn.Linear, QuantizedLinear]
    for candidate in (model, dequantize_model(model)):
        torch.testing.assert_close(candidate(x), expected, atol=0.1, rtol=0)


def test_an_offloaded_model_is_refused_unchanged(tmp_path):
    dense = model_of("llama")
    dense.save_pretrained(tmp_path)
    names = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(names, "cpu") | {"model.layers.1": "disk"}
    model = written.load(tmp_path, device_map=places, offload_folder=tmp_path / "off")
    with pytest.raises(ValueError, match=r"model\.layers\.1.* is offloaded"):
        quantize_model(model)
    assert_same_model(model, dense, 0)


@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.0.mlp"])
def test_a_quantized_part_of_a_model_is_never_reloaded_at_random(tmp_path, part):
    model = model_of("llama")
    quantize_model(model.get_submodule(part))
    model.save_pretrained(tmp_path)
    with enable("transformers", packed=True):
        assert torch.equal(logits(written.load(tmp_path)), logits(model))
    with pytest.raises(ValueError, match="quant_method"):
        written.load(tmp_path)


def test_adapters_stay_dense_and_trainable():
    model = with_lora(model_of("llama"), modules_to_save=["lm_head"])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    quantize_model(model)
    assert [*map(id, trained)] == [
        id(parameter) for parameter in model.parameters() if parameter.requires_grad
    ]
    assert sum(isinstance(module, QuantizedLinear) for module in model.modules()) >= 14


@pytest.mark.parametrize(
    ("write", "architecture", "options", "lora"),
    [
        (written.bitsandbytes, "llama", {"load_in_4bit": True}, {}),
        (written.gptq, "llama", {}, {"use_dora": True}),
        (written.gguf_file, "gpt2", {}, {}),
        (written.gguf_file, "gemma2", {}, {"target_modules": ["embed_tokens", "v_proj"]}),
        (written.awq, "qwen3_moe", {}, {}),
    ],
)
def test_tuning_from_loading_to_merging(tmp_path, write, architecture, options, lora):
    import peft

    def load():
        with enable("transformers", packed=True):
            return written.load(
                tmp_path, **{"gguf_file": "model.gguf"} if write is written.gguf_file else {}
            )

    write(tmp_path, architecture, **options)
    model = with_lora(load(), **lora)
    model.gradient_checkpointing_enable()
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(6):
        loss = model.train()(IDS, labels=IDS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    ran = fusedops.explain(logits, model.eval())
    assert sum(name.startswith("linear") for _, name in ran.kernels) >= 8

    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    again = peft.PeftModel.from_pretrained(load(), tmp_path / "adapter")
    assert_same_model(again, model)
    if "target_modules" not in lora:  # merging into a tied embedding changes the head too
        assert_same_model(dequantize_model(copy.deepcopy(again)).merge_and_unload(), model)
        merged = again.merge_and_unload(safe_merge=architecture == "llama")
        assert_same_model(merged, model)
        merged.save_pretrained(tmp_path / "merged")
        with enable("transformers", packed=True):
            assert_same_model(written.load(tmp_path / "merged"), model)


def test_an_initialisation_may_change_the_base_weight():
    model = quantize_model(model_of("llama"))
    expected = copy.deepcopy(model)
    assert_same_model(with_lora(model, init_lora_weights="pissa").eval(), expected)


def test_formats_by_name_and_their_fallbacks(capsys):
    dense = nn.Sequential(*(nn.Linear(width, 8) for width in (256, 96, 20)))
    for format, options, expected in [
        ("Q4_K", {}, ["Q4_K", "Q5_0", "int8"]),
        ("q6_k", {}, ["Q6_K", "Q8_0", "int8"]),
        ("nf4", {"nested": True}, ["nf4"] * 3),
        ("int4", {"symmetric": False}, ["int4"] * 3),
        ("int4", {"group_size": 64}, ["int4", "int8", "int8"]),
    ]:
        model = copy.deepcopy(dense)
        warning = only_warning_of(model, format=format, **options)
        assert ("2 got int8 per row" in warning) == (expected[2] == "int8")
        assert "3/3" in capsys.readouterr().err
        for layer, plain, actual in zip(model, dense, expected, strict=True):
            weight = fusedops.pack(plain.weight, actual, **options if actual == expected[0] else {})
            assert torch.equal(layer.weight, weight.dequantize())
    for format, options in [
        ("Q3_K", {}),
        ("int4", {"group_size": 12}),
        (torch.int8, {"nested": True}),
    ]:
        with pytest.raises(ValueError, match=r"must be one of|multiple of 8|name of a format"):
            quantize_model(dense, format, **options)
    assert all(type(layer) is nn.Linear for layer in dense)


@pytest.mark.parametrize(
    ("architecture", "format"),
    [("qwen3_moe", "nf4"), ("gemma3_text", "Q8_0"), ("gpt2", "int4"), ("gpt_oss", "mxfp4")],
)
def test_quantizing_while_loading(tmp_path, architecture, format):
    model_of(architecture).save_pretrained(tmp_path)
    options = {"experts": True, "embeddings": True, "skip": "*.0.*.*o*_proj"}
    expected = quantize_model(written.load(tmp_path, dtype=torch.bfloat16), format, **options)
    config = fusedops.integrations.quantization_config(format, **options)
    with enable("transformers", packed=True):
        model = written.load(tmp_path, quantization_config=config, dtype=torch.bfloat16)
        assert model.state_dict().keys() == expected.state_dict().keys()
        assert torch.equal(logits(model), logits(expected))
        model.save_pretrained(tmp_path / "packed")
        assert torch.equal(logits(written.load(tmp_path / "packed", dtype="auto")), logits(model))
        with pytest.raises(ValueError, match="is for a dense checkpoint"):
            written.load(tmp_path / "packed", quantization_config=config)
        with pytest.raises(ValueError, match="Unknown quantization type"):  # others are the host's
            written.load(tmp_path, quantization_config={"quant_method": "unheard"})
