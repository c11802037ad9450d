"""Remakes tests/data/tokenizers.json: small vocabularies, and what llama.cpp makes of a text.

    python scripts/make_tokenizer_samples.py PATH_OF_LLAMA_TOKENIZE

The merges are learned from that text without cutting it into words, so every wrong cut shows.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from fusedops.checkpoints._gguf.splitting import SPLITTINGS

TARGET = Path(__file__).parents[1] / "tests/data/tokenizers.json"
TEXT = (
    "Hello world, it's HELLO'S camelCaseWord and WE'LL see!  Two spaces,   three\tand a tab.\n\n"
    "  x = f(a[1], b_c) + `q`; // 1234567 or 3.14, 22nd a/b!/\n\r\n\n<|user|> hi <tool>go</tool>\n"
    "caf\u00e9 cafe\u0301 na\u00efve \u043f\u0440\u0438\u0432\u0435\u0442 \u0570\u0561\u0575 "
    "\u4f60\u597d\uff0c\u4e16\u754c\u3002abc\u4e2d\u3053\u3093\u306b\u3061\u306f "
    "\ud55c\uad6d\uc5b4 "
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u0663\u0664\u00bd \U0001f680\U0001f636\u200d\U0001f32b "
    "$5+<=>^~| \u00a0 end... \n   "
)
UNSEEN = "\u1780\U0001f9ea "  # so that SentencePiece falls back to bytes
_SPACE = "\u2581"
_ADDED = {"<unk>": 2, "<s>": 3, "</s>": 3, "<|user|>": 3, "<tool>": 4, "</tool>": 4}
# Further special tokens, among which llama.cpp finds those that end generation.
_ENDINGS = {
    "llama3": ["<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|start_header_id|>"],
    "qwen": ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|fim_pad|>", "<|file_sep|>"],
    "gpt-oss": ["<|endoftext|>", "<|start|>", "<|end|>", "<|return|>", "<|call|>"],
    "phi3": ["<|endoftext|>", "<|end|>", "<|assistant|>"],
    "gemma3": ["<eos>", "<start_of_turn>", "<end_of_turn>"],
    "gemma4": ["<eos>", "<|turn>", "<turn|>", "<|tool_response>"],
}


def _learn(text: str, alphabet: list[str]) -> tuple[list[str], list[str]]:
    tokenizer = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=4000, max_token_length=8, initial_alphabet=alphabet)
    # Every short stretch, so that merges overlap as in a real vocabulary.
    tokenizer.train_from_iterator([text[at : at + 4] for at in range(len(text))], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return [*model["vocab"]], [" ".join(pair) for pair in model["merges"]]


def _vocabulary(model: str, tokens: list[str], has_bytes: bool, **keys: Any) -> dict[str, Any]:
    types = _ADDED | {f"<0x{byte:02X}>": 6 for byte in range(256 * has_bytes)}
    types |= {token: 1 for token in tokens if token not in types}
    ids = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {"model": model, "tokens": [*types], "token_type": [*types.values()]} | ids | keys


def _vocabularies() -> dict[str, dict[str, Any]]:
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = _learn(as_bytes.pre_tokenize_str(TEXT)[0][0], as_bytes.alphabet())
    pieces, joins = _learn(TEXT.replace(" ", _SPACE), [])
    joins = [join for join in joins if "\n" not in join]  # Gemma has none across lines
    found = {
        "gpt2": _vocabulary("gpt2", [*tokens, "Hello"], False, merges=merges),
        "llama": _vocabulary("llama", pieces, True),
        "gemma4": _vocabulary(
            "gemma4", [piece for piece in pieces if "\n" not in piece[1:]], True, merges=joins
        ),
        "t5": _vocabulary("t5", [piece for piece in pieces if _SPACE not in piece[1:]], False),
    }
    for name in ("llama", "t5"):
        found[name]["scores"] = [-1 - at / 64 for at in range(len(found[name]["tokens"]))]
    return found


def write_vocabulary(path: Path, keys: dict[str, Any]) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    adders: dict[type, Any] = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        str: writer.add_string,
    }
    for key, value in keys.items():
        adders.get(type(value), writer.add_array)(f"tokenizer.ggml.{key}", value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def _run(program: str, keys: dict[str, Any]) -> tuple[list[int], list[int]]:
    """The text's ids, and those that end generation."""
    with tempfile.TemporaryDirectory() as folder:
        write_vocabulary(model := Path(folder, "model.gguf"), keys)
        (text := Path(folder, "text")).write_bytes((UNSEEN + TEXT).encode())
        command = [program, "-m", str(model), "-f", str(text), "--ids", "--no-escape", "--verbose"]
        ran = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    return json.loads(ran.stdout), sorted(map(int, re.findall(r"EOG token += (\d+)", ran.stderr)))


def main(program: str) -> None:
    vocabularies = _vocabularies()
    changes: list[tuple[str, dict[str, Any]]] = [
        *(("gpt2", {"pre": name}) for name in SPLITTINGS),
        ("gpt2", {"pre": "llama-bpe", "add_bos_token": False}),
        ("gpt2", {"pre": "qwen2", "add_bos_token": True, "add_eos_token": True}),
        *(("llama", {"add_space_prefix": flag}) for flag in (True, False)),
        ("gemma4", {}),
        ("t5", {"add_space_prefix": True, "remove_extra_whitespaces": True, "add_bos_token": True}),
    ]
    cases = [
        {"vocabulary": name, "keys": keys, "ids": _run(program, vocabularies[name] | keys)[0]}
        for name, keys in changes
    ]
    endings = {}
    for name, tokens in _ENDINGS.items():
        keys = _vocabulary("llama", [], True, eos_token_id=len(_ADDED) + 256)
        keys["tokens"], keys["token_type"] = (
            keys["tokens"] + tokens,
            keys["token_type"] + [3] * len(tokens),
        )
        endings[name] = {
            "tokens": tokens,
            "ends": [keys["tokens"][at] for at in _run(program, keys)[1]],
        }
    samples = {
        "text": UNSEEN + TEXT,
        "vocabularies": vocabularies,
        "cases": cases,
        "endings": endings,
    }
    TARGET.write_text(json.dumps(samples, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
