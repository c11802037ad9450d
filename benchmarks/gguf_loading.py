"""Time transformers loading a GGUF file on the CPU, with and without fusedops."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

import fusedops


class TimedModule(type(gguf)):
    """Times whichever `gguf.dequantize` is imported while it is the module's class."""

    seconds = 0.0

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        is_loader = sys._getframe(1).f_code.co_name == "load_gguf_checkpoint"
        return _timed(value) if name == "dequantize" and is_loader else value


def _timed(dequantize: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        start = time.perf_counter()
        result = dequantize(*args)
        TimedModule.seconds += time.perf_counter() - start
        return result

    return call


def load(file: Path) -> tuple[list[torch.Tensor], float, float]:
    """The weights, the seconds spent dequantizing, and those of the whole load."""
    TimedModule.seconds, start = 0.0, time.perf_counter()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=file.name, dtype=torch.float32
    )
    return list(model.state_dict().values()), TimedModule.seconds, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="of an architecture that loads through NumPy")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    gguf.__class__ = TimedModule
    expected, *_ = load(options.file)
    times: dict[str, list[list[float]]] = {"transformers": [], "with fusedops": []}
    for _ in range(options.rounds):
        for label, samples in times.items():
            is_ours = label == "with fusedops"
            with (
                fusedops.integrations.enable("transformers")
                if is_ours
                else contextlib.nullcontext()
            ):
                weights, *seconds = load(options.file)
            pairs = zip(weights, expected, strict=True)
            if not all(torch.equal(*(t.view(torch.int32) for t in pair)) for pair in pairs):
                sys.exit(f"{label}: the weights differ")
            samples.append(seconds)
    for label, samples in times.items():
        dequantizing, whole = map(statistics.median, zip(*samples, strict=True))
        print(f"{label:<14} dequantizing {dequantizing:7.3f} s   whole load {whole:6.2f} s")
    print("The float32 weights are identical.")


if __name__ == "__main__":
    main()
