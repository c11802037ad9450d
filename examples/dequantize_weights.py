"""Quantize a real model's weights per channel in plain PyTorch, and dequantize them with fusedops.

python examples/dequantize_weights.py                     # distilbert/distilgpt2
python examples/dequantize_weights.py model.safetensors   # a local file
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

import fusedops

Quantized = tuple[Tensor, Tensor, Tensor]


def find_weights(model: str) -> str:
    if model.endswith(".safetensors"):
        return model
    if Path(model).is_dir():
        return str(Path(model, "model.safetensors"))
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, "model.safetensors")


def quantize(weight: Tensor) -> Quantized:
    """Asymmetric int8 with a float16 scale and a zero point per row, both shaped [rows, 1]."""
    low, high = weight.float().aminmax(dim=1, keepdim=True)
    low, high = low.clamp(max=0), high.clamp(min=0)
    scales = ((high - low) / 255).clamp(min=torch.finfo(torch.float16).tiny).half()
    zero_points = (-128 - low / scales).round().clamp(-128, 127)
    q = ((weight.float() / scales).round() + zero_points).clamp(-128, 127)
    return q.to(torch.int8), scales, zero_points.to(torch.int8)


def eager(q: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    return (q.half() - zero_points) * scales


def fused(q: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    return fusedops.dequantize_per_channel(q, scales, zero_points, 0, torch.float16)


def milliseconds(dequantize: Callable[..., Tensor], layers: list[Quantized], device: str) -> float:
    times = []
    for _ in range(11):
        start = time.perf_counter()
        for layer in layers:
            dequantize(*layer)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description="Dequantize a real model's weights.")
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="name or file")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    try:
        tensors = load_file(find_weights(options.model)).values()
    except (OSError, ValueError, SafetensorError) as error:
        parser.error(f"cannot read {options.model}: {error}")
    weights = [t for t in tensors if t.dim() == 2 and t.is_floating_point() and t.numel()]
    if not weights:
        parser.error(f"{options.model} has no weight matrices")

    layers = [quantize(weight.to(options.device)) for weight in weights]
    paths: Counter[str] = Counter()
    equal = 0
    for layer in layers:
        ran = fusedops.explain(fused, *layer)
        paths[ran.path] += 1
        equal += torch.equal(ran.result.view(torch.int16), eager(*layer).view(torch.int16))
    slow, fast = (milliseconds(way, layers, options.device) for way in (eager, fused))

    count = sum(weight.numel() for weight in weights)
    print(f"{options.model}: {len(layers)} matrices, {count / 1e6:.1f} million weights")
    print(f"path on {options.device}: {', '.join(paths)}")
    print(f"equal to eager, bit for bit: {equal} of {len(layers)}")
    print(f"eager {slow:.2f} ms, fusedops {fast:.2f} ms: {slow / fast:.1f}x faster")
    return 0 if equal == len(layers) else 1


if __name__ == "__main__":
    raise SystemExit(main())
