"""Teaches a GGUF model one answer with a LoRA, merges that into a GGUF file, and asks llama.cpp.

python examples/tune_for_llama_cpp.py tuned.gguf
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from peft import LoraConfig, get_peft_model
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedops

SMALL_MODEL = "unsloth/SmolLM2-135M-Instruct-GGUF", "SmolLM2-135M-Instruct-Q4_K_M.gguf"


def tune(file: Path, adapter: str, prompt: str, answer: str, steps: int, rate: float) -> int:
    """Gives the number of the answer's tokens."""
    with fusedops.integrations.enable("transformers", packed=True):
        tokenizer: Any = AutoTokenizer.from_pretrained(file.parent, gguf_file=file.name)
        packed: Any = AutoModelForCausalLM.from_pretrained(
            file.parent, gguf_file=file.name, device_map="auto"
        )
    model = get_peft_model(packed, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    asked = tokenizer(prompt, return_tensors="pt").input_ids.to(packed.device)
    ids = tokenizer(prompt + answer, return_tensors="pt").input_ids.to(packed.device)
    start = asked.shape[1]
    labels = ids.clone()
    labels[:, :start] = -100
    optimizer = torch.optim.AdamW([part for part in model.parameters() if part.requires_grad], rate)
    for _ in trange(steps, desc="Tuning"):
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(adapter)
    reply = model.generate(asked, max_length=ids.shape[1], do_sample=False)
    print("PyTorch:", tokenizer.decode(reply[0, start:]).strip())
    return ids.shape[1] - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", help="the GGUF file to write")
    parser.add_argument("--model", type=Path, help="a GGUF file; default: SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The name of my cat is")
    parser.add_argument("--answer", default=" Professor Marmalade the Third.")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rate", type=float, default=1e-3)
    options = parser.parse_args()
    torch.manual_seed(0)
    file = options.model or Path(hf_hub_download(*SMALL_MODEL))
    with tempfile.TemporaryDirectory() as adapter:
        count = tune(file, adapter, options.prompt, options.answer, options.steps, options.rate)
        # Rounding to 4 bits again would lose much of a small change.
        merge = ["quantize", str(file), options.out, "--adapter", adapter, "--format", "Q8_0"]
        subprocess.run([sys.executable, "-m", "fusedops", *merge], check=True)

    ask = ["llama-completion", "-m", options.out, "-p", options.prompt, "-n", str(count)]
    ask += ["--temp", "0", "-no-cnv", "--no-display-prompt"]
    try:
        reply = subprocess.run(ask, capture_output=True, text=True, check=True)
    except FileNotFoundError:
        sys.exit("llama.cpp's llama-completion is not on the PATH")
    print("llama.cpp:", reply.stdout.strip())


if __name__ == "__main__":
    main()
