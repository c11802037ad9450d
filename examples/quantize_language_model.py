"""Quantize a language model's linear layers; compare memory, speed and perplexity; generate text.

python examples/quantize_language_model.py                       # SmolLM2-135M-Instruct, int8
python examples/quantize_language_model.py openai-community/gpt2 --dtype float8_e4m3fn
"""

from __future__ import annotations

import argparse
import copy
import math
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedops
from fusedops.nn import QuantizedLinear

WINDOW = 256
ROUNDS = 3


class EagerLinear(torch.nn.Module):
    """The same weights, dequantized in plain PyTorch."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.q = torch.nn.Buffer(layer.weight_q)
        self.scales = torch.nn.Buffer(layer.weight_scales)
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, (self.q.float() * self.scales).to(x.dtype), self.bias)


def in_eager(model: Any) -> Any:
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            model.set_submodule(name, EagerLinear(layer))
    return model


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


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="int8", choices=("int8", "float8_e4m3fn", "float8_e5m2"))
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
    try:
        text = options.text.read_text() if options.text else topics["execmodel"]
        tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
        dense: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the model or the text: {error}")
    dense = dense.to(device)
    dense.generation_config.pad_token_id = tokenizer.eos_token_id
    fused = fusedops.nn.quantize_model(copy.deepcopy(dense), getattr(torch, options.dtype))

    question = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        question = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(question, return_tensors="pt").to(device)
    limit = {"truncation": True, "max_length": options.text_tokens}
    tokens = tokenizer(text, return_tensors="pt", **limit).input_ids.to(device)
    if tokens.shape[1] < 2:
        sys.exit("the text is too short for a perplexity")

    models = {"dense": dense, "eager": in_eager(fused), "fusedops": fused}
    speeds: dict[str, list[float]] = {label: [] for label in models}
    rows, answers = [], {}
    for label in tqdm([*models] * ROUNDS, "generating", leave=False):  # in turn, to share the noise
        answers[label], speed = generate(models[label], prompt, options.new_tokens)
        speeds[label].append(speed)
    for label, model in models.items():
        speed = statistics.median(speeds[label])
        size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6
        rows.append(
            f"{label:<10}{size:>12.0f}{speed:>12.1f}{perplexity(model, tokens, label):>12.3f}"
        )

    print(f"\n{options.model}, {options.dtype} weights, computing in {dtype} on {device}")
    print(f"{'':<10}{'weights MB':>12}{'tokens/s':>12}{'perplexity':>12}", *rows, sep="\n")
    print(f"\nSame tokens as eager: {answers['eager'] == answers['fusedops']}")
    for label in ("dense", "fusedops"):
        print(f"\n{label}: {tokenizer.decode(answers[label], skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
