"""`fusedops quantize` to a GGUF file, against the gguf package and llama.cpp's programs."""

import runpy
import sys
from pathlib import Path

import gguf
import gguf_files
import numpy as np
import pytest
import torch
from commands import fusedops_command, llama_cpp, needs_llama_cpp, quantize

import fusedops
from fusedops._export.gguf_types import FILE_TYPES

pytestmark = pytest.mark.xdist_group("hosts")


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def values_in(path):
    tensors = gguf.GGUFReader(path).tensors
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}


def keys_in(path):
    fields = gguf.GGUFReader(path).fields
    return {key: (field.types, field.contents()) for key, field in fields.items() if key[0] != "G"}


@pytest.mark.parametrize("format", FILE_TYPES)
def test_values_and_metadata_are_kept(llama, tmp_path, format):
    out = quantize(llama, tmp_path / "out.gguf", "--format", format.lower())
    keys, before, after = keys_in(out), values_in(llama), values_in(out)
    name = gguf.LlamaFileType(keys.pop("general.file_type")[1]).name
    assert name.startswith(f"MOSTLY_{format}") and keys.pop("general.quantization_version")[1] == 2
    assert keys == keys_in(llama) and [*after] == [*before]
    bound = {"4": 0.095, "5": 0.05, "6": 0.02, "8": 0.006}.get(format[1], 0.002)
    for name, values in before.items():
        error = np.linalg.norm(after[name] - values) / np.linalg.norm(values)
        assert error == 0 if values.ndim == 1 else bound / 20 < error < bound, name


@needs_llama_cpp
@pytest.mark.parametrize(
    "shape",
    [{"layers": 16}, {"layers": 9, "width": 96, "is_tied": True}, {"experts": 8}, {"experts": 3}],
    ids=str,
)
def test_each_tensor_gets_the_type_that_llama_cpp_gives_it(write_llama, tmp_path, shape):
    source = write_llama(tmp_path / "model.gguf", **shape)
    for format in ("Q4_K_M", "Q4_K_S", "Q5_K_M", "Q4_0", "Q8_0"):
        llama_cpp("quantize", source, tmp_path / "theirs.gguf", format)
        ours = quantize(source, tmp_path / f"{format}.gguf", "--format", format)
        assert types_in(ours) == types_in(tmp_path / "theirs.gguf"), format


@pytest.mark.parametrize("name", gguf_files.NAMES)
def test_every_architecture_survives(tmp_path, name):
    out = quantize(gguf_files.FOLDER / f"{name}.gguf", tmp_path / f"{name}.gguf", "--format=F16")
    before, after = values_in(gguf_files.FOLDER / f"{name}.gguf"), values_in(out)
    assert before.keys() == after.keys() and "F16" in types_in(out).values()
    assert all(np.allclose(after[key], before[key], 1e-3, 1e-6) for key in before)


def test_a_split_file_becomes_one(tmp_path):
    gguf_files.changed(tmp_path, "qwen3", split_max_tensors=9)
    whole = quantize(gguf_files.FOLDER / "qwen3.gguf", tmp_path / "a.gguf", "--format=Q4_0")
    joined = quantize(min(tmp_path.glob("qwen3-*")), tmp_path / "b.gguf", "--format=Q4_0")
    assert keys_in(joined).keys() == keys_in(whole).keys()
    assert all(np.array_equal(a, values_in(whole)[key]) for key, a in values_in(joined).items())


def divergence(capsys, source, other, text):
    capsys.readouterr()
    assert fusedops_command("compare", source, other, "--text", text) == 0
    return float(capsys.readouterr().out.splitlines()[1].split()[-1])


def test_calibration_lowers_the_divergence(llama, text, tmp_path, capsys):
    plain = quantize(llama, tmp_path / "plain.gguf", "--format=Q4_K")
    weighed = quantize(llama, tmp_path / "weighed.gguf", "--format=Q4_K", "--calibration", text)
    assert divergence(capsys, llama, weighed, text) < 0.8 * divergence(capsys, llama, plain, text)


@needs_llama_cpp
@pytest.mark.parametrize("experts", [0, 3])
def test_an_imatrix_is_what_we_measure(write_llama, text, tmp_path, experts):
    source = write_llama(tmp_path / "model.gguf", experts=experts)
    for file, kind in (("new.gguf", "gguf"), ("old.dat", "dat")):
        options = "-c", 128, "--no-ppl", "--output-format", kind, "--no-escape"
        llama_cpp("imatrix", "-m", source, "-f", text, "-o", tmp_path / file, *options)
    model = gguf_files.load(source)
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(tmp_path, gguf_file=source.name)(text.read_text()).input_ids
    ours = fusedops.nn.measure_importance(model, torch.tensor(ids[:640]).view(5, 1, 128))
    del ours["lm_head.weight"]
    for file in ("new.gguf", "old.dat"):
        theirs = fusedops.checkpoints.load_importance(tmp_path / file, model.config.model_type)
        for name, columns in ours.items():
            assert (theirs[name] - columns.flatten()).norm() < 0.02 * columns.norm(), name

    imatrix = "--imatrix", tmp_path / "new.gguf"
    llama_cpp("quantize", *imatrix, source, tmp_path / "theirs.gguf", "Q4_0")
    out = quantize(source, tmp_path / "ours.gguf", "--format=Q4_0", *imatrix)
    assert types_in(out) == types_in(tmp_path / "theirs.gguf")
    weights = ours["model.layers.1.self_attn.q_proj.weight"].numpy()
    exact, *rounded = (
        values_in(file)["blk.1.attn_q.weight"] for file in (source, out, tmp_path / "theirs.gguf")
    )
    our_error, their_error = (((values - exact) ** 2 * weights).sum() for values in rounded)
    assert our_error <= their_error


@needs_llama_cpp
def test_the_example_gets_its_answer_from_llama_cpp(llama, tmp_path, monkeypatch, capsys):
    source = quantize(llama, tmp_path / "packed.gguf", "--format=Q4_K_M")
    script = str(Path(__file__).parents[2] / "examples/tune_for_llama_cpp.py")
    options = [f"--model={source}", "--prompt=my cat:", "--answer=Felix", "--rate=0.005"]
    monkeypatch.setattr(sys, "argv", [script, str(tmp_path / "tuned.gguf"), *options])
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    runpy.run_path(script, run_name="__main__")
    assert capsys.readouterr().out.splitlines() == ["PyTorch: Felix", "llama.cpp: Felix"]
