"""`fusedops run`, and the dtype that a GGUF file gets."""

import io
import re

import gguf_files
import pytest
import torch
import written
from backends import HAS_GPU, needs_tested_transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedops
from fusedops._cli import sources
from fusedops._cli.main import main
from fusedops._runtime import native

TEMPLATE = "{% for message in messages %}{{ message.role[0] }}:{{ message.content }};{% endfor %}a:"
DEVICE = "cuda" if HAS_GPU else "cpu"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    (root / "packed").mkdir()
    written.write_gguf(root / "packed/model.gguf", "llama")
    written.model_of("llama").save_pretrained(root / "dense")
    tokenizer = AutoTokenizer.from_pretrained(root / "packed", gguf_file="model.gguf")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(root / "dense")
    return root


def load(folder, **options):
    with fusedops.integrations.enable("transformers", packed=True):
        return AutoModelForCausalLM.from_pretrained(folder, **options)


def continuation(model, tokenizer, text, tokens):
    ids = tokenizer(text, return_tensors="pt").input_ids.to(model.device)
    result = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens)
    return tokenizer.decode(result[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("name", ["packed", "packed/model.gguf", "packed:model.gguf"])
def test_a_prompt_is_continued(folder, monkeypatch, capsys, name):
    monkeypatch.chdir(folder)
    assert main(["run", name, "abc", "--max-tokens", "5"]) == 0
    printed = capsys.readouterr()
    model = load("packed", gguf_file="model.gguf", device_map=DEVICE)
    tokenizer = AutoTokenizer.from_pretrained("packed", gguf_file="model.gguf")
    assert printed.out == continuation(model, tokenizer, "abc", 5) + "\n"
    assert re.fullmatch(r"\[5 tokens, [\d.]+ a second\]", printed.err.splitlines()[-1])


@needs_tested_transformers
def test_no_kernels_are_sought_on_the_hub(folder, monkeypatch):
    """On a GPU without a network, that would raise."""
    monkeypatch.delenv("USE_HUB_KERNELS")
    if not HAS_GPU:
        assert load(folder / "dense").use_kernels
    assert not sources.load(str(folder / "packed"))[0].use_kernels


def test_a_chat_remembers_its_turns(folder, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n"))
    assert main(["run", str(folder / "dense"), "--max-tokens", "4"]) == 0
    printed = capsys.readouterr()
    model, tokenizer = (
        load(folder / "dense", device_map=DEVICE),
        AutoTokenizer.from_pretrained(folder / "dense"),
    )
    first = continuation(model, tokenizer, "u:one;a:", 4)
    assert printed.out.splitlines() == [
        first,
        continuation(model, tokenizer, f"u:one;a:{first};u:two;a:", 4),
    ]
    assert printed.err.count("not replayed: it is dense; try --format") == 2


def test_a_dense_model_is_quantized_and_replayed(folder, capsys):
    assert main(["run", str(folder / "dense"), "abc", "--format", "Q8_0", "--max-tokens", "5"]) == 0
    assert re.fullmatch(r"\[5 tokens, [\d.]+ a second\]", capsys.readouterr().err.splitlines()[-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.gguf", "a"], "absent.gguf: there is no such file"),
        (["packed", "a", "--format", "nf4"], "--format is for a dense model"),
        (["dense", "a", "--format", "Q9"], "Q9"),
        (["packed"], "packed has no chat template"),
        (["packed", "x" * 70], "the prompt has 7[01] tokens, but needs 1 to 63"),
    ],
)
def test_bad_input_gets_one_line(folder, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(folder)
    assert main(["run", *arguments]) == 1
    assert re.match(f"fusedops: .*{message}", capsys.readouterr().err.splitlines()[-1])


@pytest.mark.parametrize(
    ("path", "has_bfloat16"), [(b"portable", False), (b"avx2", False), (b"avx512", True)]
)
def test_a_gguf_file_gets_the_quick_dtype(folder, tmp_path, monkeypatch, path, has_bfloat16):
    def dtype_with(folder=folder / "packed", gguf_file="model.gguf", **options):
        return load(folder, gguf_file=gguf_file, **options).dtype

    keys, tensors = gguf_files.read("qwen3")
    head = torch.ones(len(tensors["token_embd.weight"][0]), keys["qwen3.embedding_length"])
    gguf_files.write(tmp_path / "dense_head.gguf", keys, tensors | {"output.weight": head})
    monkeypatch.setattr(native.library, "fusedops_best_cpu_path", lambda: path)
    monkeypatch.setattr(native.library, "fusedops_multiplies_bfloat16", lambda: has_bfloat16)
    with_dense_products = {
        dtype_with(attn_implementation="eager"),
        dtype_with(gguf_files.FOLDER, "gpt_oss.gguf"),  # it has no other attention
        dtype_with(tmp_path, "dense_head.gguf"),
    }
    assert with_dense_products == {torch.bfloat16 if has_bfloat16 else torch.float32}
    on_cpu = torch.float32 if path == b"portable" else torch.bfloat16
    assert dtype_with() == dtype_with(device_map="cpu", dtype="auto") == on_cpu
    assert dtype_with(device_map="auto") == (torch.bfloat16 if HAS_GPU else on_cpu)
    assert [dtype_with(dtype=dtype) for dtype in (torch.float32, torch.half)] == [
        torch.float32,
        torch.half,
    ]
