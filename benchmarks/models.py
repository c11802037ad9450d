"""Loads a checkpoint with transformers and generates text: time, peak memory and tokens a second.

python benchmarks/models.py model.gguf                # packed
python benchmarks/models.py model.gguf --stock        # as transformers does it alone
python benchmarks/models.py --random=Q4_K --compile   # Llama-3-8B's shape, without a download
python benchmarks/models.py --random=nf4 --lora       # a training step; --stock is bitsandbytes
"""

import argparse
import importlib
import re
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import results
import torch
import transformers

import fusedops
from fusedops._formats import samples

_LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
}


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-6


def random_layer(format: str, dense: torch.nn.Linear, stock: bool) -> torch.nn.Module:
    if not stock:
        weight = samples.WEIGHTS[format](dense.weight.shape, str(dense.weight.device))
        return fusedops.nn.QuantizedLinear.from_weight(weight, dtype=dense.weight.dtype)
    from bitsandbytes.nn import LinearNF4, Params4bit

    layer = LinearNF4(
        dense.in_features, dense.out_features, False, dense.weight.dtype, device="meta"
    )
    layer.weight = Params4bit(dense.weight.data, False, quant_type="nf4", module=layer)
    return layer.to(dense.weight.device)


def random_model(options: argparse.Namespace, dtype: torch.dtype, device: str) -> Any:
    with torch.device(device):
        config = transformers.LlamaConfig(**_LLAMA_3_8B, num_hidden_layers=options.layers)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, layer in [*model.model.named_modules()] if options.random != "dense" else ():
        if isinstance(layer, torch.nn.Linear):
            model.model.set_submodule(name, random_layer(options.random, layer, options.stock))
    model.is_loaded_in_4bit = options.stock  # by which PEFT knows bitsandbytes' layers
    return model


def best_seconds(step: Callable[[], object]) -> float:
    return min(timeit.repeat(step, number=1, repeat=4))


def generating(model: Any, compiles: bool) -> dict[str, float]:
    settings = {"do_sample": False, "min_new_tokens": 64, "max_new_tokens": 64, "pad_token_id": 0}
    if compiles:
        settings["cache_implementation"] = "static"
        if model.device.type == "cpu":  # on a GPU, `generate` compiles by itself
            model.forward = torch.compile(model.forward)
    prompt = torch.ones(1, 1, dtype=torch.long, device=model.device)
    seconds = best_seconds(lambda: model.generate(prompt, **settings).tolist())
    return {"tokens a second": 64 / seconds}


def tuning(model: Any) -> dict[str, float]:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad])
    ids = torch.randint(model.config.vocab_size, (1, 512), device=model.device)

    def step() -> float:
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return {"s for 512 tokens": best_seconds(step)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", type=Path, nargs="?")
    parser.add_argument("--random", choices=["dense", *samples.WEIGHTS], metavar="FORMAT")
    parser.add_argument("--layers", type=int, default=32, help="of a random model")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--record", metavar="NAME", help="write to results.json, as this model's")
    options = parser.parse_args()
    if options.stock and options.random not in (None, "nf4"):
        parser.error("the only random format for --stock is nf4")
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", getattr(torch, options.dtype)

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
        model = random_model(options, dtype, device)
    else:
        path = options.path
        place = {"gguf_file": path.name} if path.is_file() else {}
        model = transformers.AutoModelForCausalLM.from_pretrained(
            path.parent if place else path, dtype=dtype, device_map=device, **place
        )
    figures = {"s to load": time.perf_counter() - start}
    figures["GB to load"] = (megabytes("VmHWM") - before) / 1e3

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()  # a random model was dense at first
    figures |= tuning(model) if options.lora else generating(model, options.compile)
    peak = (
        torch.cuda.max_memory_allocated() / 1e6 if device == "cuda" else megabytes("VmHWM") - before
    )
    figures["GB at the peak"] = peak / 1e3

    print(", ".join(f"{value:.3g} {unit}" for unit, value in figures.items()))
    if options.record:
        group = "LoRA" if options.lora else "compiled model" if options.compile else "model"
        rounded = {unit: float(f"{value:.3g}") for unit, value in figures.items()}
        contender = "stock" if options.stock else "fusedops"
        results.record(device, {f"{group} {options.record}": {contender: rounded}})


if __name__ == "__main__":
    main()
