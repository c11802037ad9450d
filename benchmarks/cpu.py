"""A GGUF file's tokens a second on the CPU beside llama.cpp's, or else one product of each format.

python benchmarks/cpu.py model.gguf --llama-bench build/bin/llama-bench
GGML_LIBRARY=build/bin/libggml-base.so python benchmarks/cpu.py
"""

import argparse
import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import linear_cases
import results
import torch
import transformers

import fusedops
from fusedops._formats import samples

FORMATS = ["dense", "int4", "awq", "nf4", "Q4_K", "Q6_K", "Q8_0"]
_ROUNDS, _TOKENS = 3, 32
# The prompt's length, and llama-bench's arguments.
_CASES = {
    "generating": (8, f"-p 0 -n {_TOKENS}"),
    "long": (2048, f"-p 0 -n {_TOKENS} -d 2048"),
    "prompt": (512, "-p 512 -n 0"),
}


class _Clock:
    """A streamer. It is given the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _times_of(model: Any, length: int, tokens: int) -> list[float]:
    prompt, clock = torch.randint(3, 1000, (1, length)), _Clock()
    # The loop looks for the end of the text as always, but for a token that cannot come.
    settings = {"eos_token_id": model.config.vocab_size, "pad_token_id": 0, "do_sample": False}
    ran = fusedops.explain(
        model.generate, prompt, max_new_tokens=tokens, streamer=clock, **settings
    )
    assert ran.replayed == tokens - 1, str(ran)
    return clock.times


def _ours(model: Any, case: str) -> float:
    length = _CASES[case][0]
    if case == "prompt":
        runs = (_times_of(model, length, 1) for _ in range(_ROUNDS))
        return max(length / (end - start) for start, end in runs)
    marks = _times_of(model, length, 2 + _ROUNDS * _TOKENS)[2::_TOKENS]
    return _TOKENS / float(torch.tensor(marks, dtype=torch.float64).diff().min())


def _theirs(program: Path, file: Path, case: str) -> float:
    settings = f"{_CASES[case][1]} -t {torch.get_num_threads()} -r {_ROUNDS} -o json --no-warmup"
    output = subprocess.check_output([program, "-m", file, *settings.split()])
    return max(json.loads(output)[0]["samples_ts"])


def model_figures(options: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    file = options.file
    with fusedops.integrations.enable("transformers", packed=True):
        model = transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name)
    for case in options.cases:
        speeds = {"fusedops": _ours(model, case)}
        if options.llama_bench:
            speeds["llama.cpp"] = _theirs(options.llama_bench, file, case)
        figures = {name: {"tokens a second": float(f"{speeds[name]:.3g}")} for name in speeds}
        yield f"model {file.stem} {case}", figures


def _error(contender: str, name: str) -> float | None:
    """Relative, against float64, on one token. The result is taken as the contender gives it."""
    generator = torch.Generator().manual_seed(0)
    dense, x = (torch.randn(rows, 4096, generator=generator) for rows in (1024, 1))
    packable = {"dense": "Q4_K", "awq": None}.get(name, name)
    weight = (
        fusedops.pack(dense, packable) if packable else samples.WEIGHTS[name](dense.shape, "cpu")
    )
    if not (made := linear_cases.CONTENDERS[contender](name, weight)):
        return None
    exact = x.bfloat16().double() @ weight.dequantize().double().T
    return float((made[0](x.bfloat16()) - exact).norm() / exact.norm())


def product_figures() -> results.Figures:
    figures: results.Figures = {}
    for name in FORMATS:
        contender = "dense" if name == "dense" else "fusedops"
        weight = samples.WEIGHTS["Q4_K" if name == "dense" else name]((14336, 4096), "cpu")
        calls, ours = linear_cases.cold_calls(contender, name, weight) or [], {}
        for tokens in (1, 16):
            measure = linear_cases.cold_time(calls, linear_cases.activations(tokens, weight))
            ours[f"ms for {tokens}"] = float(f"{min(measure() for _ in range(_ROUNDS)) * 1e3:.3g}")
        figures[f"product {name}"] = {"fusedops": ours, "llama.cpp": {}}
        for label, source in [("fusedops", contender), ("llama.cpp", "llama.cpp")]:
            if error := _error(source, name):
                figures[f"product {name}"][label]["% error"] = round(100 * error, 2)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--llama-bench", type=Path, help="of a native build")
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=[*_CASES])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--record", metavar="NAME", help="write to results.json, as this machine's")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for group, contenders in model_figures(options) if options.file else product_figures().items():
        print(group, contenders, flush=True)
        if options.record:
            results.record(f"cpu {options.record}", {group: contenders})


if __name__ == "__main__":
    main()
