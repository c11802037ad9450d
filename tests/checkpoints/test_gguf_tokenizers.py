"""A GGUF file's tokenizer, against what llama.cpp made of the same text."""

import json
from pathlib import Path

import gguf_files
import pytest
import transformers

from fusedops.checkpoints import CheckpointError
from fusedops.checkpoints._gguf.splitting import SPLITTINGS
from fusedops.integrations import enable

pytestmark = pytest.mark.xdist_group("hosts")
SAMPLES = json.loads((Path(__file__).parents[1] / "data/tokenizers.json").read_text())


def tokenizer_of(folder, vocabulary, keys, others=None, kind=None, **options):
    keys = SAMPLES["vocabularies"][vocabulary] | keys
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    gguf_files.write(folder / "m.gguf", keys | (others or {}))
    with enable("transformers"):
        kind = kind or transformers.AutoTokenizer
        return kind.from_pretrained(folder, gguf_file="m.gguf", **options)


@pytest.mark.parametrize(
    "case", SAMPLES["cases"], ids=lambda case: case["keys"].get("pre", case["vocabulary"])
)
def test_it_cuts_text_as_llama_cpp_does(tmp_path, case):
    tokenizer, text = tokenizer_of(tmp_path, case["vocabulary"], case["keys"]), SAMPLES["text"]
    assert tokenizer.encode(text) == case["ids"]
    if case["vocabulary"] != "t5":  # which drops spaces
        plain = text.replace("<", "")  # SentencePiece adds a space after a special token
        assert tokenizer.decode(tokenizer.encode(plain), skip_special_tokens=True) == plain
    if case["keys"].get("pre", "llama-bpe") == "llama-bpe":
        tokenizer.save_pretrained(tmp_path / "saved")
        again = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
        assert again.encode(text) == case["ids"]


def test_every_splitting_has_a_sample():
    assert {case["keys"].get("pre") for case in SAMPLES["cases"]} >= SPLITTINGS.keys()


@pytest.mark.parametrize("family", SAMPLES["endings"])
def test_the_tokens_that_end_generation(tmp_path, family):
    tokens, ends = SAMPLES["endings"][family].values()
    listed = ["<unk>", "<s>", "</s>", *tokens]
    listed += [f"t{number}" for number in range(32 - len(listed))]
    keys = {"tokens": listed, "token_type": [3] * 32, "eos_token_id": 3}
    file = gguf_files.changed(
        tmp_path, "qwen3", {f"tokenizer.ggml.{k}": v for k, v in keys.items()}
    )
    model = gguf_files.load(file)
    assert model.config.eos_token_id[0] == 3
    assert {listed[number] for number in model.generation_config.eos_token_id} == {*ends}


def test_ends_that_the_file_names_and_tokens_that_it_suppresses(tmp_path):
    keys = {
        "eot_token_id": 9,
        "eom_token_id": 11,
        "padding_token_id": 99,
        "suppress_tokens": [4, 77],
    }
    file = gguf_files.changed(
        tmp_path, "qwen3", {f"tokenizer.ggml.{k}": v for k, v in keys.items()}
    )
    settings = gguf_files.load(file).generation_config
    assert (settings.eos_token_id, settings.pad_token_id) == ([2, 9, 11], None)
    assert settings.suppress_tokens == [4]


def test_chat_templates_and_the_users_options(tmp_path):
    templates = {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "tools",
    }
    for kind in (transformers.AutoTokenizer, transformers.LlamaTokenizer):
        tokenizer = tokenizer_of(tmp_path, "llama", {}, templates, kind, padding_side="left")
        chat = [{"role": "user", "content": "hi"}]
        assert tokenizer.apply_chat_template(chat, tokenize=False) == "<s>hi"
        assert tokenizer.get_chat_template("tool_use") == "tools"
        assert (tokenizer.padding_side, tokenizer.eos_token) == ("left", "</s>")


def test_phi_3s_special_tokens_take_the_spaces_after_them(tmp_path):
    tokenizer = tokenizer_of(tmp_path, "llama", {}, {"general.architecture": "phi3"})
    assert tokenizer.encode("<|user|>\n hi") == tokenizer.encode("<|user|>hi")


@pytest.mark.parametrize(
    ("keys", "others", "message"),
    [
        ({"pre": "unheard-of"}, {}, "tokenizer.ggml.pre: it is unheard-of"),
        ({"model": "bert"}, {}, "tokenizer.ggml.model: it is bert"),
        ({"token_type": [1]}, {}, "token_type: .* a value for each"),
        ({"merges": [1]}, {}, "merges: .* a list of str"),
        ({}, {"tokenizer.chat_templates": ["../x"]}, "chat_templates: .* only letters"),
    ],
)
def test_what_is_refused(tmp_path, keys, others, message):
    with pytest.raises(CheckpointError, match=f"m.gguf: .*{message}"):
        tokenizer_of(tmp_path, "gpt2", keys, others)
