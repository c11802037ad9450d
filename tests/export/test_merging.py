"""`fusedops quantize --adapter`, against the tuned model in PEFT."""

import json

import gguf
import gguf_files
import pytest
import torch
import transformers
import written
from commands import fusedops_command, quantize
from safetensors.torch import load_file

from fusedops.integrations import enable

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.xdist_group("hosts"), pytest.mark.filterwarnings("ignore::UserWarning")]

EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def tune(model, folder, size=0.1, **settings):
    """As if trained. Gives its logits, which are far from the model's."""
    before = written.logits(model)
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"target_modules": "all-linear", "r": 4, "lora_alpha": 6} | settings)
    tuned = peft.get_peft_model(model, config).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    tuned.save_pretrained(folder)
    with torch.no_grad():
        after = tuned(written.IDS).logits
    assert (after - before).norm() > 0.1 * after.norm()
    return after, (after - before).norm()


def assert_is_tuned(model, tuned, share):
    expected, change = tuned
    assert (written.logits(model) - expected).norm() < share * change


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama_3_1", {}),  # GGUF permutes the rows of q and k
        ("llama_3_1", {"use_dora": True}),
        ("qwen3", {"target_modules": ["lm_head", "embed_tokens"]}),
        ("qwen2", {"modules_to_save": ["norm"], "use_rslora": True}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("bloom", {}),
        ("phi3", {}),
        ("qwen3_5", {}),
        ("qwen3_moe", EXPERTS | {"target_modules": ["k_proj"]}),
        ("gpt_oss", EXPERTS | {"target_modules": ["k_proj"]}),
    ],
    ids=str,
)
def test_into_a_gguf_file(tmp_path, name, settings):
    source = gguf_files.FOLDER / f"{name}.gguf"
    tuned = tune(gguf_files.load(source, packed=False), tmp_path / "lora", **settings)
    out = quantize(source, tmp_path / "out.gguf", "--adapter", tmp_path / "lora", "--format=F16")
    assert_is_tuned(gguf_files.load(out), tuned, 0.02)


def test_without_a_format_other_tensors_keep_their_bytes(llama, tmp_path):
    source = quantize(llama, tmp_path / "packed.gguf", "--format=Q5_K_M")
    tuned = tune(gguf_files.load(source), tmp_path / "lora", target_modules=["q_proj", "v_proj"])
    out = quantize(source, tmp_path / "out.gguf", "--adapter", tmp_path / "lora")
    assert_is_tuned(gguf_files.load(out), tuned, 0.2)
    for old, new in zip(*(gguf.GGUFReader(file).tensors for file in (source, out)), strict=True):
        assert (old.name, old.tensor_type) == (new.name, new.tensor_type)
        is_tuned = "attn_q" in old.name or "attn_v" in old.name
        assert (old.data.tobytes() != new.data.tobytes()) == is_tuned


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("out", ["out.gguf", "out"])
def test_added_tokens(write_llama, tmp_path, out, is_tied):
    source, lora = write_llama(tmp_path / "model.gguf", is_tied=is_tied), tmp_path / "lora"
    with enable("transformers"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, gguf_file=source.name)
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    model = gguf_files.load(source, packed=False)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tuned = tune(model, lora, 0.02, modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained(lora)
    is_file = out.endswith(".gguf")
    quantize(source, tmp_path / out, "--adapter", lora, "--format", "F16" if is_file else "int8")
    place, file = (tmp_path, {"gguf_file": out}) if is_file else (tmp_path / out, {})
    with enable("transformers", packed=True):
        assert_is_tuned(written.load(place, **file), tuned, 0.01 if is_file else 0.1)
        tokenizer = transformers.AutoTokenizer.from_pretrained(place, **file)
    assert tokenizer("a<tool>").input_ids == [64, 96]


def write_folder(folder, architecture, format):
    written.model_of(architecture).save_pretrained(folder / "dense")
    if format:
        return quantize(folder / "dense", folder / "packed", "--format", format)
    return folder / "dense"


@pytest.mark.parametrize(
    ("architecture", "format", "share"),
    [("llama", None, 1e-4), ("mixtral", None, 1e-4), ("qwen3_moe", "int8", 0.1)]
    + [("llama", "fp8", 0.2), ("llama", "mxfp4", 0.5)]
    + [("llama", format, 0.4) for format in ("int4", "nvfp4", "nf4")],
)
def test_a_folder_keeps_its_format(tmp_path, architecture, format, share):
    source = write_folder(tmp_path, architecture, format)
    settings = {"target_modules": ["v_proj"]} | ({} if architecture == "llama" else EXPERTS)
    with enable("transformers", packed=True):
        tuned = tune(written.load(source), tmp_path / "lora", **settings)
        out = quantize(source, tmp_path / "out", "--adapter", tmp_path / "lora")
        assert_is_tuned(written.load(out), tuned, share)
    old, new = (load_file(folder / "model.safetensors") for folder in (source, out))
    layouts = [{key: (it.dtype, it.shape) for key, it in file.items()} for file in (old, new)]
    assert layouts[0] == layouts[1]
    assert all(new[key].view(-1).view(torch.uint8).equal(old[key].view(-1).view(torch.uint8))
               for key in old if "v_proj" not in key and "experts" not in key)  # fmt: skip


def test_a_change_that_the_file_stores_in_another_way_is_refused(tmp_path, capsys):
    source = gguf_files.FOLDER / "gemma3.gguf"  # its norms are 1 + weight
    tune(gguf_files.load(source), tmp_path, modules_to_save=["norm"])
    assert fusedops_command("quantize", source, tmp_path / "out.gguf", "--adapter", tmp_path) == 1
    assert "norm.weight: the adapter changes it" in capsys.readouterr().err


def test_trainable_tokens(tmp_path):
    source = write_folder(tmp_path, "gemma3_text", None)
    settings = {"trainable_token_indices": [5, 9], "target_modules": ["v_proj"]}
    tuned = tune(written.load(source), tmp_path / "lora", **settings)
    out = quantize(source, tmp_path / "out", "--adapter", tmp_path / "lora")
    assert_is_tuned(written.load(out), tuned, 1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"init_lora_weights": "pissa"}, "unchanged weights"),
        ({"r": 8}, "size mismatch"),
        ({"target_modules": ["k_proj"]}, "for another model"),
    ],
)
def test_an_adapter_that_does_not_fit(tmp_path, capsys, change, message):
    source, file = write_folder(tmp_path, "llama", None), tmp_path / "lora/adapter_config.json"
    tune(written.load(source), file.parent)
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert fusedops_command("quantize", source, tmp_path / "out", "--adapter", file.parent) == 1
    error = capsys.readouterr().err
    assert message in error and str(file.parent) in error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dense", "lora"]
