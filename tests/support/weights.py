"""A PackedWeight of each format, with its values by the oracle."""

import functools
from pathlib import Path

import gguf
import oracle
import torch
from oracle import random_bits, random_values
from packed_calls import up
from safetensors.torch import load_file

from fusedops import PackedWeight
from fusedops._formats import samples
from fusedops._formats.checking import Stored


def dense(weight, dtype=torch.float32):
    """From its tensors by name, through the oracle of the function that has those arguments."""
    tensors = {name: tensor.cpu() for name, tensor in weight.tensors.items()}
    options = list(Stored(*weight._arguments).options or ())

    def call(name, required=(), **more):
        return getattr(oracle, name)(**dict.fromkeys(required) | tensors, **more, out_dtype=dtype)

    match Stored(*weight._arguments).format:
        case "bnb4":
            return call("dequantize_bnb4", blocksize=options[0], shape=options[1:])
        case "mxfp4":
            return call("dequantize_mxfp4")
        case "nvfp4":
            return call(
                "dequantize_nvfp4",
                **dict(zip(["divide", "high_first", "swizzled"], options, strict=True)),
            )
        case "gptq":
            named = dict(zip(["bits", "group_size", "version"], options, strict=True))
            return call("dequantize_gptq", ["qzeros", "g_idx"], **named, transpose=True)
        case "awq":
            return call("dequantize_awq", ["qzeros"], group_size=options[0], transpose=True)
        case "pack_quantized":
            bits, group_size, columns = options
            if (g_idx := tensors.pop("g_idx", None)) is not None:  # a group for each column
                for name in tensors.keys() - {"packed"}:
                    places = g_idx.long()[..., None, :].expand(*tensors[name].shape[:-1], columns)
                    tensors[name] = tensors[name].gather(-1, places)
                group_size = 1
            return call(
                "dequantize_packed",
                ["zero_points"],
                bits=bits,
                group_size=group_size,
                columns=columns,
            )
        case "mlx":
            return call("dequantize_mlx", bits=options[0], group_size=options[1])
        case "affine":
            stack = [1] * (tensors["q"].dim() - 2)
            return call("dequantize_per_block", ["zero_points"], block_size=stack + options)
    return call("dequantize_gguf", qtype=weight.format)


def _words(*shape):
    return random_bits(shape, torch.int32, seed=len(shape) + shape[-1])


def _scales(*shape, dtype=torch.float16):
    return (random_values(shape, torch.float32).abs() / 256 + 2**-10).to(dtype)


def _bytes(*shape):
    return random_bits(shape, torch.uint8)


def with_g_idx(n, k, group=64, dtype=torch.int32, scales=torch.float16):
    g_idx, groups = torch.randperm(k, dtype=dtype) // group, up(k, group)
    parts = _words(n, k // 8), _scales(n, groups, dtype=scales), _words(up(n, 8), groups)
    return PackedWeight.pack_quantized(*parts, 4, group, k, g_idx)


def _swizzled(n, k):
    scales = _bytes(up(n, 128) * 128, up(k, 64) * 4) % 64 + 16
    return PackedWeight.nvfp4(_bytes(n, k // 2), scales, 3.0, True, True, True)


def _mxfp8(n, k, dtype):
    scales = (_bytes(n, k // 32) % 9 + 115).view(torch.float8_e8m0fnu)
    return PackedWeight.affine(random_values((n, k), dtype), scales, None, [1, 32])


# Beside the library's own samples: the options that those leave out.
MAKERS = {
    name: lambda n, k, make=make: make((n, k), "cpu") for name, make in samples.WEIGHTS.items()
}
MAKERS |= {
    "gpt_oss": lambda n, k: PackedWeight.mxfp4(
        _bytes(n, k // 32, 16), _bytes(n, k // 32) % 9 + 120
    ),
    "nvfp4_swizzled": _swizzled,
    "int4_g_idx": with_g_idx,
    "int4_g_idx_int64": lambda n, k: with_g_idx(n, k, dtype=torch.int64),
    "int4_symmetric": lambda n, k: PackedWeight.pack_quantized(
        _words(n, k // 8), _scales(n, k // 32, dtype=torch.bfloat16), None, 4, 32, k
    ),
    "int3_per_row": lambda n, k: PackedWeight.pack_quantized(
        _words(n, k * 3 // 32),
        _scales(n, 1, dtype=torch.float32),
        _words(up(n * 3, 32), 1),
        3,
        -1,
        k,
    ),
    "int3_by_32": lambda n, k: PackedWeight.pack_quantized(
        _words(n, k * 3 // 32), _scales(n, k // 32), _words(up(n * 3, 32), k // 32), 3, 32, k
    ),
    "gptq2_by_64": lambda n, k: PackedWeight.gptq(
        _words(k // 16, n), _scales(up(k, 64), n), _words(up(k, 64), up(n, 16)), None, 2, 64
    ),
    "gptq4_v2": lambda n, k: PackedWeight.gptq(
        _words(k // 8, n), _scales(up(k, 64), n), _words(up(k, 64), up(n, 8)), None, 4, 64, 2
    ),
    "mlx3_by_32": lambda n, k: PackedWeight.mlx(
        _words(n, k * 3 // 32), _scales(n, k // 32), -_scales(n, k // 32).flip(0), 3, 32
    ),
    **{
        f"mlx{bits}": lambda n, k, bits=bits: samples._mlx((n, k), "cpu", bits)
        for bits in (2, 5, 8)
    },
    "fp8_e5m2": lambda n, k: PackedWeight.affine(
        random_values((n, k), torch.float8_e5m2), _scales(n, 1), None, [1, k]
    ),
    "uint8_zeros": lambda n, k: PackedWeight.affine(
        _bytes(n, k), _scales(n, up(k, 64)), _bytes(n, up(k, 64)), [1, 64]
    ),
    "mxfp8": lambda n, k: _mxfp8(n, k, torch.float8_e4m3fn),
    "mxfp8_e5m2": lambda n, k: _mxfp8(n, k, torch.float8_e5m2),
    "gptq4_by_32": lambda n, k: PackedWeight.gptq(
        _words(k // 8, n), _scales(k // 32, n, dtype=torch.float32), None, None, 4, 32
    ),
    "awq_by_64": lambda n, k: PackedWeight.awq(
        _words(k, n // 8),
        _scales(up(k, 64), n, dtype=torch.bfloat16),
        _words(up(k, 64), n // 8),
        64,
    ),
}


def make(name, n, k, stack=()):
    """Seeded. The matrices of a stack differ."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(n + k)
        if not stack:
            return MAKERS[name](n, k)
        count = torch.Size(stack).numel()
        if name in ("nf4", "fp4"):
            tensors = MAKERS[name](count * n, k).tensors
            return PackedWeight.bnb4(**tensors, blocksize=64, shape=[*stack, n, k])
        weight = MAKERS[name](n, k)

    def stacked(tensor):
        bits = tensor.view(oracle.SAME_WIDTH[tensor.itemsize]).flatten()
        step = len(bits) // max(len(tensor), 1) if tensor.dim() > 1 else 1
        rolled = torch.stack([bits.roll(at * step) for at in range(count)])
        return rolled.view(tensor.dtype).view(*stack, *tensor.shape)

    return torch.utils._pytree.tree_map(
        lambda tensor: stacked(tensor) if tensor.dim() else tensor.expand(stack).clone(), weight
    )


@functools.cache
def _real_tensors():
    reader = gguf.GGUFReader(Path(__file__).parent.parent / "data/distilgpt2-slice.gguf")
    return {
        tensor.tensor_type.name: torch.from_numpy(tensor.data.copy()) for tensor in reader.tensors
    }


REAL_GGUF_TYPES = list(_real_tensors())


def real_gguf(qtype):
    return PackedWeight.gguf(_real_tensors()[qtype], qtype)


def real_dense():
    """What those were encoded from."""
    return load_file(Path(__file__).parent.parent / "data/distilgpt2-slice.safetensors")["weight"]
