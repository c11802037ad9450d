"""Loads a checkpoint with transformers and generates text: time, peak memory and tokens a second.

python benchmarks/random_gguf.py llama-3-8b model.gguf  # a file of a real shape, without a download
python benchmarks/models.py model.gguf                  # packed and replayed
python benchmarks/models.py model.gguf --cases 1x4096   # one row, after a prompt of 4096 tokens
python benchmarks/models.py model.gguf --drafts 8       # each step checks 8 tokens, all wrong
python benchmarks/models.py model.gguf --budget 7       # a mixture on a GPU of 7 GB
python benchmarks/models.py model.gguf --plain          # packed, with disable_compile=True
python benchmarks/models.py model.gguf --stock          # as transformers does it alone
python benchmarks/models.py --random=Q4_K --shape=gemma-3-12b
python benchmarks/models.py --random=nf4 --lora         # a training step; --stock is bitsandbytes
"""

import argparse
import importlib
import random
import re
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import results
import torch
import transformers
from random_models import SHAPES, random_model

import fusedops


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-6


def held_to(budget: int) -> dict[str, Any]:
    torch.cuda.set_per_process_memory_fraction(budget / torch.cuda.mem_get_info()[1])
    return {"device_map": "auto", "max_memory": {0: budget, "cpu": 2**40}}


def best_seconds(step: Callable[[], object]) -> float:
    return min(timeit.repeat(step, number=1, repeat=4))


class Generating:
    """Plain `generate` on random prompts."""

    def __init__(self, model: Any, options: argparse.Namespace) -> None:
        self._model = model
        self._settings = {"disable_compile": options.plain, "do_sample": options.sample}
        if options.sample:
            self._settings |= {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
        if options.drafts:
            self._settings["prompt_lookup_num_tokens"] = options.drafts
            blank = torch.zeros(1, options.drafts, dtype=torch.int64, device=model.device)
            drafter: Any = transformers.generation.PromptLookupCandidateGenerator
            drafter.get_candidates = lambda _, ids: (torch.cat([ids, blank], -1), None)
        self._tokens = options.tokens or (128 if model.device.type == "cuda" else 64)
        self._replays = not (options.plain or options.stock)

    def seconds(self, batch: int, length: int, steps: int) -> float:
        """For the prompt's pass and that many steps."""
        prompt = torch.randint(3, 1000, (batch, length), device=self._model.device)
        settings = self._settings | {"max_new_tokens": steps + 1}
        # The loop looks for the end of the text as always, but for a token that cannot come.
        settings |= {"eos_token_id": self._model.config.vocab_size, "pad_token_id": 0}
        start = time.perf_counter()
        ran = fusedops.explain(lambda: self._model.generate(prompt, **settings)[:, -1].tolist())
        assert ran.replayed == steps * self._replays, str(ran)
        return time.perf_counter() - start

    def _first_token(self, length: int) -> float:
        """From the call until a streamer has it."""
        times, prompt = [], torch.randint(3, 1000, (1, length), device=self._model.device)
        streamer = SimpleNamespace(
            put=lambda _: times.append(time.perf_counter()), end=lambda: None
        )
        start = time.perf_counter()
        self._model.generate(
            prompt, streamer=streamer, max_new_tokens=1, pad_token_id=0, **self._settings
        )
        return times[1] - start

    def _best(self, *call: int) -> float:
        return min(self.seconds(*call) for _ in range(3))

    def _other_lengths(self, batch: int, length: int) -> Iterator[int]:
        """Each after a prompt's pass alone, which may set up kernels for its shape."""
        for other in range(length + 1, length + 8):
            self.seconds(batch, other, 0)
            yield other

    def figures(self, batch: int, length: int) -> dict[str, float]:
        """The prompt's pass is taken off, as llama-bench leaves it out."""
        with torch.no_grad():  # loads the kernels that a plain pass needs too
            self._model(
                torch.randint(3, 1000, (batch, length), device=self._model.device), logits_to_keep=1
            )
        first = self.seconds(batch, length, 1)
        prompt = self._best(batch, length, 0)
        step = (self._best(batch, length, self._tokens) - prompt) / self._tokens
        figures = {
            "tokens a second": batch / step,
            "prompt tokens a second": batch * length / prompt,
        }
        if batch == 1:
            figures["ms to the first token"] = 1e3 * min(
                self._first_token(length) for _ in range(7)
            )
        if self._replays:
            figures["s to get ready"] = first - prompt - step
            extras = [
                self.seconds(batch, other, 2) - self._best(batch, other, 0) - 2 * step
                for other in self._other_lengths(batch, length)
            ]
            figures["ms more for a later call"] = 1e3 * statistics.median(extras)
        return figures

    def memory_over_calls(self) -> dict[str, float]:
        """Beyond the weights, between 200 calls of mixed lengths."""
        tensors = [*self._model.parameters(), *self._model.buffers()]
        weights = sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())
        choices, figures = random.Random(0), {}
        for number in range(1, 201):
            self.seconds(1, choices.choice([3, 20, 100, 700]) + number, choices.randrange(1, 20))
            if number in (20, 200):
                torch.cuda.empty_cache()
                figures[f"MB after {number} calls"] = (torch.cuda.memory_reserved() - weights) / 1e6
        return figures


def tuning(model: Any, options: argparse.Namespace) -> dict[str, float]:
    import peft

    if options.checkpointing:
        model.gradient_checkpointing_enable()
    stacks = {
        name.rpartition(".")[2] for name, value in model.named_parameters() if value.dim() == 3
    }
    # With "all-linear", PEFT would double the rank of a stack that has both gate and up.
    layers = ["q_proj", "k_proj", "v_proj", "o_proj"] if stacks else "all-linear"
    config = peft.LoraConfig(r=16, target_modules=layers, target_parameters=[*stacks])
    model, tokens = peft.get_peft_model(model, config).train(), options.tokens or 512
    trained = [value for value in model.parameters() if value.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)  # as Trainer has it
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)

    def step() -> float:
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return {
        f"s for {tokens} tokens": best_seconds(step),
        "M trained": sum(map(torch.numel, trained)) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", type=Path, nargs="?")
    parser.add_argument("--random", metavar="FORMAT", help="dense, awq, or a format of pack")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b", help="of a random model")
    parser.add_argument("--layers", type=int, help="of a random model")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--checkpointing", action="store_true", help="for --lora")
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--sample", action="store_true", help="with top-k, top-p and a penalty")
    parser.add_argument("--drafts", type=int, metavar="TOKENS")
    parser.add_argument("--cases", nargs="+", default=["1x8"], metavar="ROWSxPROMPT")
    parser.add_argument(
        "--tokens", type=int, help="default: 128 on a GPU, 64 on a CPU, 512 for --lora"
    )
    parser.add_argument("--many-calls", action="store_true", help="watch a GPU's memory")
    parser.add_argument("--budget", type=float, metavar="GB", help="of a GPU's memory")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--record", metavar="NAME", help="write to results.json, as this model's")
    options = parser.parse_args()
    if options.stock and options.random not in (None, "dense", "nf4"):
        parser.error("the only random formats for --stock are dense and nf4")
    device = "cuda" if torch.cuda.is_available() else "cpu"

    if not options.stock:
        fusedops.integrations.enable("transformers", packed=True)
    for module in (
        "transformers.models.llama.modeling_llama",
        "transformers.models.auto.modeling_auto",
        "gguf",
    ):
        importlib.import_module(module)  # so that they do not count
    before, start = megabytes("VmRSS"), time.perf_counter()
    if options.random:
        model = random_model(options.shape, options.random, options.layers, options.stock, device)
    else:
        path = options.path
        folder, file = (path.parent, {"gguf_file": path.name}) if path.is_file() else (path, {})
        placing = held_to(int(options.budget * 1e9)) if options.budget else {"device_map": device}
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=options.dtype, use_kernels=False, **file, **placing
        )
    figures = {"s to load": time.perf_counter() - start}
    figures["GB to load"] = (megabytes("VmHWM") - before) / 1e3

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()  # a random model was dense at first
    generating, (case, *other_cases) = Generating(model, options), options.cases
    figures |= (
        tuning(model, options) if options.lora else generating.figures(*map(int, case.split("x")))
    )
    peak = (
        torch.cuda.max_memory_allocated() / 1e6 if device == "cuda" else megabytes("VmHWM") - before
    )
    figures["GB at the peak"] = peak / 1e3
    if options.many_calls:
        figures |= generating.memory_over_calls()
    report(options, device, case, figures)
    for case in other_cases:
        report(options, device, case, generating.figures(*map(int, case.split("x"))))


def report(options: argparse.Namespace, device: str, case: str, figures: dict[str, float]) -> None:
    rounded = {unit: float(f"{value:.3g}") for unit, value in figures.items()}
    print(f"{case}:", ", ".join(f"{value:g} {unit}" for unit, value in rounded.items()), flush=True)
    if options.record:
        group = f"LoRA {options.record}" if options.lora else f"model {options.record} {case}"
        contender = "stock" if options.stock else "plain" if options.plain else "fusedops"
        # Models need not be timed on the machine that timed the kernels.
        results.record(f"{device} models", {group: {contender: rounded}})


if __name__ == "__main__":
    main()
