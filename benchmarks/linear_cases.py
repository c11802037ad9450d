"""Products to time, and the peers that have them. Weights are cold: each call has another copy."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import ggml
import timing
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

import fusedops
from fusedops import PackedWeight
from fusedops._formats import samples

# Of Llama-3-8B, N x K. "The layer" is the sum over these.
LAYER = [(4096, 4096), (14336, 4096), (4096, 14336)]
LARGEST = (28672, 8192)
FORMATS = [name for name in samples.WEIGHTS if name not in ("F32", "F16", "BF16")]
_COLD_BYTES = {"cuda": 200e6, "cpu": 600e6}

Call = Callable[[Tensor], Tensor]
# From a format's name and a weight in it: a call on a fresh copy and that copy's bytes, or None.
Contender = Callable[[str, PackedWeight], tuple[Call, int] | None]


def _fusedops(name: str, weight: PackedWeight, **options: Any) -> tuple[Call, int]:
    clone = tree_map(torch.clone, weight)
    return lambda x: fusedops.linear(x, clone, **options), clone.nbytes


def _dequantized(name: str, weight: PackedWeight) -> tuple[Call, int]:
    clone = tree_map(torch.clone, weight)
    return lambda x: F.linear(x, clone.dequantize(x.dtype)), clone.nbytes


def _dense(name: str, weight: PackedWeight) -> tuple[Call, int]:
    dense = weight.dequantize(torch.bfloat16)
    return lambda x: F.linear(x, dense), dense.nbytes


_HUMMING = {
    "int4": {"dtype": "int4", "group_size": 128},
    "int8": {"dtype": "int8"},
    "fp8": {"dtype": "float8e4m3"},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}


def _humming(name: str, weight: PackedWeight) -> tuple[Call, int] | None:
    if name not in _HUMMING or weight.device.type != "cuda":
        return None
    from humming.layer import HummingLayer

    n, k = weight.shape
    options = {"weight_config": _HUMMING[name], "torch_dtype": torch.bfloat16}
    layer = HummingLayer(shape_n=n, shape_k=k, **options).cuda()
    layer.load_from_unquantized(weight.dequantize(torch.bfloat16))
    layer.transform()
    return layer, weight.nbytes


def _bitsandbytes(name: str, weight: PackedWeight) -> tuple[Call, int] | None:
    if name != "nf4":
        return None
    from bitsandbytes.nn import LinearNF4, Params4bit

    n, k = weight.shape
    layer = LinearNF4(k, n, bias=False, compute_dtype=torch.bfloat16, device="meta").eval()
    layer.weight = Params4bit(
        weight.dequantize(torch.bfloat16), False, quant_type="nf4", module=layer
    )
    return layer.to(weight.device), weight.nbytes


def _torch_int4(name: str, weight: PackedWeight) -> tuple[Call, int] | None:
    """On other random codes: it has no quantizer."""
    if name != "int4" or weight.device.type != "cpu":
        return None
    n, k = weight.shape
    codes = torch.randint(16, (n, k), dtype=torch.int32)
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales = torch.rand(k // 128, n, 2, dtype=torch.bfloat16)
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, 128, scales), weight.nbytes


def _llama_cpp(name: str, weight: PackedWeight) -> tuple[Call, int] | None:
    types = {row.name: row.ggml_type for row in fusedops.formats()}
    if types.get(name) is None or weight.device.type != "cpu" or "GGML_LIBRARY" not in os.environ:
        return None
    for_tokens = cache(partial(ggml.product, weight.data, types[name], width=weight.shape[1]))
    return lambda x: for_tokens(len(x))(x), weight.nbytes


CONTENDERS: dict[str, Contender] = {
    "fusedops": _fusedops,
    "batch invariant": partial(_fusedops, batch_invariant=True),
    "FP8 activations": partial(_fusedops, activations=torch.float8_e4m3fn),
    "dense": _dense,
    "dequantize first": _dequantized,
    "humming": _humming,
    "bitsandbytes": _bitsandbytes,
    "torch int4": _torch_int4,
    "llama.cpp": _llama_cpp,
}


def cold_calls(contender: str, name: str, weight: PackedWeight) -> list[Call] | None:
    """Enough of them that no weight is still in a cache when its turn comes again."""
    first = CONTENDERS[contender](name, weight)
    if first is None:
        return None
    more = max(1, int(_COLD_BYTES[weight.device.type] / first[1]))
    return [first[0], *(CONTENDERS[contender](name, weight)[0] for _ in range(more))]


def cold_time(calls: list[Callable[..., Tensor]], *args: Tensor) -> timing.Measure:
    def each_once() -> None:
        for call in calls:
            call(*args)

    if args[0].is_cuda:
        measure = timing.graph_time(each_once, -(-16 // len(calls)))
    else:
        measure = timing.wall_time(each_once, "cpu", 1)
    return lambda kept=each_once: measure() / len(calls)  # a CUDA graph keeps no tensor alive


def activations(tokens: int, weight: PackedWeight) -> Tensor:
    return torch.randn(tokens, weight.shape[-1], dtype=torch.bfloat16, device=weight.device)


def routings(tokens: int) -> list[Tensor]:
    """Several choices of 8 among 128 experts, so that the chosen matrices are cold."""
    return [torch.rand(tokens, 128, device="cuda").topk(8).indices for _ in range(16)]


def experts(name: str, tokens: int, device: str) -> tuple[PackedWeight, Tensor, list[Tensor]]:
    """Qwen3-30B-A3B's: the stack, x, and the routings."""
    flat = samples.WEIGHTS[name]((128 * 1536, 2048), device)
    weight = tree_map(lambda tensor: tensor.unflatten(0, (128, 1536)), flat)
    return weight, activations(tokens, weight), routings(tokens)


def grouped_mm(x: Tensor, dense: Tensor, ids: Tensor) -> Callable[[], Tensor]:
    """The product alone: its tokens are sorted beforehand."""
    chosen, order = ids.flatten().sort()
    rows = x[order // ids.shape[1]]
    ends = torch.bincount(chosen, minlength=len(dense)).cumsum(0).int()
    return lambda: torch._grouped_mm(rows, dense.mT, ends)
