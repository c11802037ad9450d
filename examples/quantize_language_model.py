"""Quantize a language model to each format; compare size, perplexity and speed; generate text.

python examples/quantize_language_model.py                # SmolLM2-135M-Instruct, every format
python examples/quantize_language_model.py openai-community/gpt2 --formats nf4 Q4_K
"""

from __future__ import annotations

import argparse
import copy
import math
import statistics
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedops
from fusedops.nn import QuantizedLinear

WINDOW = 256
ROUNDS = 3
FORMATS = [
    "Q8_0",
    "int8",
    "fp8",
    "mxfp8",
    "Q6_K",
    "Q5_K",
    "Q5_1",
    "Q5_0",
    "Q4_K",
    "Q4_1",
    "Q4_0",
    "nf4",
    "fp4",
    "int4",
    "nvfp4",
    "mxfp4",
]


def perplexity(model: Any, tokens: Tensor, label: str) -> float:
    windows = [window for window in tokens.split(WINDOW, 1) if window.shape[1] > 1]
    losses = [
        model(window, labels=window).loss.item() * (window.shape[1] - 1)
        for window in tqdm(windows, f"{label}: perplexity", leave=False)
    ]
    return math.exp(sum(losses) / (sum(window.shape[1] - 1 for window in windows)))


def generate(model: Any, prompt: Any, count: int) -> tuple[list[int], float]:
    """The new tokens, and how many came per second."""
    start = time.perf_counter()
    tokens = model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
    new = tokens[0, -count:].tolist()
    return new, count / (time.perf_counter() - start)


def other_formats(model: Any, label: str) -> str:
    """GGUF's K types need widths in multiples of 256, and other layers fall back."""
    formats = [
        own.packed_weight.format for own in model.modules() if isinstance(own, QuantizedLinear)
    ]
    others = Counter(own for own in formats if label.startswith("Q") and own != label)
    return ", ".join(f"{count} of {len(formats)} layers in {own}" for own, count in others.items())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS, metavar="NAME")
    parser.add_argument(
        "--dtype", choices=("int8", "float8_e4m3fn", "float8_e5m2"), help="this one alone"
    )
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--text", type=Path, help="for perplexity; by default Python's own manual")
    parser.add_argument("--text-tokens", type=int, default=2048)
    options = parser.parse_args()
    if options.new_tokens < 1 or options.text_tokens < 2:
        parser.error("--new-tokens must be at least 1, and --text-tokens at least 2")
    return options


@torch.inference_mode()
def main() -> None:
    options = parse_options()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float)
    warnings.filterwarnings("ignore", "quantize_model")  # the table says which formats were used
    try:
        text = options.text.read_text() if options.text else topics["execmodel"]
        tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
        dense: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the model or the text: {error}")
    dense = dense.to(device)
    dense.generation_config.pad_token_id = tokenizer.eos_token_id

    question = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        question = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(question, return_tensors="pt").to(device)
    limit = {"truncation": True, "max_length": options.text_tokens}
    tokens = tokenizer(text, return_tensors="pt", **limit).input_ids.to(device)
    if tokens.shape[1] < 2:
        sys.exit("the text is too short for a perplexity")

    formats = {name: name for name in options.formats}
    formats = {options.dtype: getattr(torch, options.dtype)} if options.dtype else formats
    rows, answers = [], []
    for label, format in {"dense": None, **formats}.items():
        model = fusedops.nn.quantize_model(copy.deepcopy(dense), format) if format else dense
        runs = [generate(model, prompt, options.new_tokens) for _ in range(ROUNDS)]
        speed = statistics.median(speed for _, speed in runs)
        size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6
        figures = f"{size:>12.0f}{perplexity(model, tokens, label):>12.3f}{speed:>12.1f}"
        rows.append(f"{label:<14}{figures}  {other_formats(model, label)}".rstrip())
        answers.append(f"{label}: {tokenizer.decode(runs[0][0], skip_special_tokens=True)!r}")

    print(f"\n{options.model}, computing in {dtype} on {device}")
    print(
        f"{'':<14}{'weights MB':>12}{'perplexity':>12}{'tokens/s':>12}",
        *rows,
        "",
        *answers,
        sep="\n",
    )


if __name__ == "__main__":
    main()
