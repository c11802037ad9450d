"""Loads a checkpoint with transformers and generates text: time, peak memory and tokens a second.

python benchmarks/models.py model.gguf                # packed
python benchmarks/models.py model.gguf --stock        # as transformers does it alone
python benchmarks/models.py --random=Q4_K --compile   # Llama-3-8B's shape, without a download
"""

import argparse
import contextlib
import importlib
import re
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import fusedops
from fusedops._formats import samples

_LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
}


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-6


def random_model(format: str, dtype: torch.dtype, device: str) -> Any:
    with torch.device(device):
        config = transformers.LlamaConfig(**_LLAMA_3_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, layer in [*model.model.named_modules()] if format != "dense" else ():
        if isinstance(layer, torch.nn.Linear):
            weight = samples.WEIGHTS[format](layer.weight.shape, device)
            model.model.set_submodule(
                name, fusedops.nn.QuantizedLinear.from_weight(weight, dtype=dtype)
            )
    return model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", type=Path, nargs="?")
    parser.add_argument("--random", choices=["dense", *samples.WEIGHTS], metavar="FORMAT")
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", getattr(torch, options.dtype)

    host = (
        contextlib.nullcontext()
        if options.stock
        else fusedops.integrations.enable("transformers", packed=True)
    )
    for module in (
        "transformers.models.llama.modeling_llama",
        "transformers.models.auto.modeling_auto",
        "gguf",
    ):
        importlib.import_module(module)  # so that they do not count
    before, start = megabytes("VmRSS"), time.perf_counter()
    with host:
        if options.random:
            model = random_model(options.random, dtype, device)
        else:
            path = options.path
            place = {"gguf_file": path.name} if path.is_file() else {}
            model = transformers.AutoModelForCausalLM.from_pretrained(
                path.parent if place else path, dtype=dtype, device_map=device, **place
            )
    print(
        f"loading: {time.perf_counter() - start:.2f} s, peak {megabytes('VmHWM') - before:.0f} MB"
    )

    settings = {"do_sample": False, "min_new_tokens": 64, "max_new_tokens": 64, "pad_token_id": 0}
    if options.compile:
        settings["cache_implementation"] = "static"
        if device == "cpu":  # on a GPU, `generate` compiles by itself
            model.forward = torch.compile(model.forward)
    rates = []
    for _ in range(4):
        start = time.perf_counter()
        model.generate(torch.ones(1, 1, dtype=torch.long, device=device), **settings).tolist()
        rates.append(64 / (time.perf_counter() - start))
    print(
        f"generating: {max(rates):.1f} tokens a second, peak {megabytes('VmHWM') - before:.0f} MB"
    )


if __name__ == "__main__":
    main()
