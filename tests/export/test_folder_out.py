"""`fusedops quantize` to a folder, which stock transformers opens with the format's library."""

import copy
import json

import pytest
import torch
import transformers
import written
from commands import fusedops_command, quantize

import fusedops
from fusedops.integrations import enable

pytestmark = pytest.mark.xdist_group("hosts")

# The most that a weight may be off, as a share of its norm.
ERRORS = {"int4": 0.13, "int8": 0.01, "fp8": 0.03, "nvfp4": 0.11, "mxfp4": 0.14}
ERRORS |= {"nf4": 0.1, "fp4": 0.14}


def stock(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    if config["quant_method"] == "bitsandbytes":
        pytest.importorskip("bitsandbytes")
        return written.load(folder, device_map="cpu")
    pytest.importorskip("compressed_tensors")
    # It decodes its 4-bit floats to bfloat16, whatever the model's dtype.
    return written.load(folder, dtype=torch.bfloat16 if "fp4" in config["format"] else "auto")


def ours(folder, packed=True):
    with enable("transformers", packed=packed):
        return written.load(folder)


@pytest.mark.parametrize(
    ("architecture", "format"),
    [("llama", format) for format in ERRORS]
    + [("gemma3_text", "int4"), ("gpt2", "nf4")]
    + [("qwen3_moe", "int4"), ("mixtral", "int8")],
)
def test_stock_transformers_gives_our_logits(tmp_path, architecture, format):
    dense = written.model_of(architecture)
    dense.save_pretrained(tmp_path / "dense")
    out = quantize(tmp_path / "dense", tmp_path / "out", "--format", format, "--shard-size=0.04")
    assert len([*out.glob("*.safetensors")]) > 1
    theirs = stock(out)
    written.assert_same_model(ours(out), theirs, 0.02 if theirs.dtype == torch.bfloat16 else 2e-5)
    assert fusedops_command("convert", out, tmp_path / "back", "--dtype=float32") == 0
    back = written.load(tmp_path / "back").state_dict()
    for name, weight in dense.state_dict().items():
        error = (back[name] - weight).norm() / weight.norm().clamp(min=1e-9)
        is_layer = weight.dim() > 1 and ".0." in name.replace(".1.", ".0.")
        assert 0 < error < ERRORS[format] if is_layer and ".gate." not in name else error == 0, name


@pytest.mark.parametrize("kind", ["gguf", "awq"])
def test_a_quantized_source(llama, tmp_path, kind):
    source = llama if kind == "gguf" else tmp_path / "awq"
    if kind == "awq":
        dense = written.awq(source, "llama")
    else:
        with enable("transformers"):
            dense = written.load(llama.parent, gguf_file=llama.name)
    out = quantize(source, tmp_path / "out", "--format=int8")
    written.assert_same_model(stock(out), dense, 0.05)
    if kind == "gguf":
        assert transformers.AutoTokenizer.from_pretrained(out)("ab c").input_ids == [94, 93, 66]


def test_calibration_is_what_quantize_model_does(llama, text, tmp_path):
    assert fusedops_command("convert", llama, tmp_path / "dense", "--dtype=float32") == 0
    out = quantize(tmp_path / "dense", tmp_path / "out", "--format=int4", "--calibration", text)
    plain = quantize(tmp_path / "dense", tmp_path / "plain", "--format=int4")
    dense, tokenizer = written.load(tmp_path / "dense"), transformers.AutoTokenizer
    ids = tokenizer.from_pretrained(out)(text.read_text(), return_tensors="pt").input_ids
    importance = fusedops.nn.measure_importance(dense, ids.split(256, 1))
    packed = fusedops.nn.quantize_model(copy.deepcopy(dense), "int4", importance=importance)
    models = ours(out), packed, ours(plain)
    for name in importance.keys() - {"lm_head.weight"}:
        command, function, unweighed = (
            (model.get_parameter(name).dequantize() - dense.get_parameter(name)).square().sum(0)
            @ importance[name]
            for model in models
        )
        assert command < 0.9 * unweighed and abs(command - function) < 0.01 * function, name
