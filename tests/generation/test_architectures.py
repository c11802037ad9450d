"""Each step's logits, replayed and by transformers' own code."""

import re
from pathlib import Path

import pytest
import small_models as small
import torch
import transformers
import written
from backends import needs_tested_transformers
from small_models import check, model_of, prompts
from transformers import AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fusedops

POPULAR = "llama mistral qwen2 qwen3 qwen3_moe gemma2 gemma3_text phi3 gpt_oss qwen3_5_text gpt2"


@pytest.mark.parametrize("architecture", POPULAR.split())
def test_popular_architectures(device, architecture):
    # A GPU multiplies by experts only in 16 bits, in which a rounding may tip a router's choice.
    settings = {"num_experts_per_tok": 4} if architecture in ("qwen3_moe", "gpt_oss") else {}
    dtype = torch.float16 if settings and device == "cuda" else torch.float32
    model = model_of(architecture, device, dtype, **settings)
    for lengths in [(3, 5), (small.WINDOW + 4, 2)]:
        check(model, prompts(*lengths, device=device), small.WINDOW)


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe"])
def test_routing_follows_each_token(architecture):
    check(model_of(architecture), prompts(4), 12)


@pytest.mark.parametrize(
    ("name", "refusal"), [("hub/flash-attn", None), ("mine", "attends with mine")]
)
def test_attention_by_another_name(monkeypatch, name, refusal):
    for interface in (transformers.AttentionInterface, transformers.AttentionMaskInterface):
        monkeypatch.setitem(interface._global_mapping, name, interface()["sdpa"])
    model = model_of()
    model.config._attn_implementation = name
    check(model, prompts(3, 5), refusal=refusal)


def test_soft_caps_that_bite(device):
    settings = {"attn_logit_softcapping": 0.05, "_attn_implementation": "eager"}
    check(model_of("gemma2", device, **settings), prompts(5, device=device))


@pytest.mark.parametrize(
    "format", ["Q4_K", "Q6_K", "Q8_0", "nf4", "int4", "int8", "fp8", "mxfp4", "nvfp4"]
)
def test_formats(device, format):
    config = small.config_of("qwen2", hidden_size=256, intermediate_size=256, num_hidden_layers=2)
    dense = small.dense_model(config).to(device, torch.bfloat16)
    model = fusedops.nn.quantize_model(dense, format, embeddings=True)
    check(model, prompts(4, device=device))


@pytest.mark.parametrize("writer", ["gptq", "awq", "fp8", "gguf_file"])
def test_checkpoints(device, tmp_path, writer):
    getattr(written, writer)(tmp_path, "llama")
    source = {"gguf_file": "model.gguf"} if writer == "gguf_file" else {}
    with fusedops.integrations.enable("transformers", packed=True):
        model = written.load(tmp_path, device_map=device, **source)
    check(model, {"input_ids": written.IDS.to(device)}, min_new_tokens=6)


def test_the_text_after_an_image(device):
    config = small.config_of("qwen2_vl", image_token_id=120, vision_start_token_id=121)
    config.text_config.rope_parameters["mrope_section"] = [2, 3, 3]
    model = small.quantized(small.dense_model(config, AutoModelForImageTextToText).to(device))
    for side in (4, 2):
        ids = torch.tensor([[5, 121, *[120] * (side * side // 4), 7, 9]])
        inputs = {
            "input_ids": ids,
            "mm_token_type_ids": (ids == 120).int(),
            "pixel_values": torch.randn(side * side, 3 * 2 * 14 * 14),
            "image_grid_thw": torch.tensor([[1, side, side]]),
        }
        check(model, {name: tensor.to(device) for name, tensor in inputs.items()})


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rope_that_changes_with_the_length(device, kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    if kind == "longrope":
        rope |= {
            "original_max_position_embeddings": 8,
            "short_factor": [1] * 8,
            "long_factor": [5] * 8,
        }
    model = model_of("llama", device, rope_parameters=rope, max_position_embeddings=8)
    inputs = prompts(4, device=device)
    ran = small.generate(model, inputs, 10)
    assert ran.replayed == 9 or "on the host" in ran.not_replayed
    assert (
        small.error_between(
            ran.result.logits, small.plain_logits(model, inputs, ran.result.sequences)
        )
        < 1e-4
    )


@pytest.mark.slow
@needs_tested_transformers
@pytest.mark.filterwarnings("ignore")
def test_every_causal_language_model():
    built, replayed = 0, 0
    for architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            model = model_of(architecture)
            small.generate(model, prompts(3, 6), 2, disable_compile=True)
        except Exception:  # these sizes do not suit it
            continue
        counts = []
        for inputs in (prompts(3, 6), prompts(11)):
            ran = small.generate(model, inputs)
            expected = small.plain_logits(model, inputs, ran.result.sequences)
            assert small.error_between(ran.result.logits, expected) < 1e-4, architecture
            assert ran.replayed == 5 or ran.not_replayed, architecture
            counts.append(ran.replayed)
        built, replayed = built + 1, replayed + (counts == [5, 5])
    page = (Path(__file__).parents[2] / "docs/generating.md").read_text()
    assert re.findall(r"Of the (\d+) [^.]*?, (\d+) are replayed", page) == [
        (str(built), str(replayed))
    ]
