"""The benchmarked packed formats, and what each peer runs for them."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import fusedops
from fusedops._formats import samples
from fusedops._formats.names import in_words
from fusedops._ops.registry import OPS
from fusedops._triton_kernels.facts.formats import BLOCKS

Call = Callable[[], Any]
QUANTIZED_GGUF = [name for name, block in BLOCKS.items() if not block.dtype]


class Case(NamedTuple):
    format: str
    args: tuple[Any, ...]

    @property
    def op(self) -> Any:
        return OPS[f"dequantize_{self.format}"].overloads


def _case(name: str, sample: Any, *options: Any, **settings: Any) -> Callable[..., Case]:
    return lambda shape, device: Case(name, (*sample(shape, device, **settings), *options))


def _bnb4(shape: tuple[int, int], device: str, nested: bool) -> Case:
    """With the real code, since bitsandbytes has it built in."""
    packed, absmax, code, *rest = samples.bnb4(shape, device, nested)
    if importlib.util.find_spec("bitsandbytes"):
        code = importlib.import_module("bitsandbytes.functional").get_4bit_type("nf4", device)
    return Case("bnb4", (packed, absmax, code, *rest))


CASES: dict[str, Callable[[tuple[int, int], str], Case]] = {
    **{name: _case("gguf", samples.gguf, qtype=name) for name in QUANTIZED_GGUF},
    "nf4": partial(_bnb4, nested=False),
    "nf4_nested": partial(_bnb4, nested=True),
    "mxfp4": _case("mxfp4", samples.mxfp4),
    "mxfp4_transposed": _case("mxfp4", samples.mxfp4, True),
    "nvfp4": _case("nvfp4", samples.nvfp4),
    "nvfp4_comfy": _case("nvfp4", samples.nvfp4, False, True, True),
    **{f"gptq{bits}": _case("gptq", samples.gptq, bits=bits) for bits in (2, 3, 4, 8)},
    **{
        f"gptq{bits}_transposed": _case("gptq", samples.gptq, 1, True, bits=bits) for bits in (3, 4)
    },
    **{
        f"gptq{bits}_g_idx": _case("gptq", samples.gptq, bits=bits, indexed=True) for bits in (3, 4)
    },
    "gptq4_g_idx_transposed": _case("gptq", samples.gptq, 1, True, indexed=True),
    "awq": _case("awq", samples.awq),
    "awq_transposed": _case("awq", samples.awq, True),
    **{in_words(bits): _case("packed", samples.pack_quantized, bits=bits) for bits in (3, 4, 8)},
}


def _diffusers(case: Case) -> Call | None:
    if case.format != "gguf":
        return None
    from diffusers.quantizers.gguf import utils

    data, qtype, dtype = case.args
    decode = utils.dequantize_functions.get(getattr(utils.gguf.GGMLQuantizationType, qtype, None))
    elements, size = BLOCKS[qtype].elements, BLOCKS[qtype].size
    if decode is None:
        return None
    return lambda: decode(data.view(-1, size), elements, size).reshape(len(data), -1).to(dtype)


def _vllm(case: Case) -> Call | None:
    data, qtype, *_ = case.args
    if case.format != "gguf" or not data.is_cuda or qtype.startswith("TQ") or "FP4" in qtype:
        return None
    if (spec := importlib.util.find_spec("vllm_gguf_plugin")) is None:
        raise ImportError("vllm-gguf-plugin is not installed")
    # Its Triton kernels need no vLLM, but the package's __init__ does.
    sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    from vllm_gguf_plugin.triton.dequantize.interface import ggml_dequantize_triton

    number = next(row.ggml_type for row in fusedops.formats() if row.name == qtype)
    elements, size = BLOCKS[qtype].elements, BLOCKS[qtype].size
    shape = (len(data), data.shape[1] // size * elements)
    return partial(ggml_dequantize_triton, data, number, *shape, case.args[2])


def _bitsandbytes(case: Case) -> Call | None:
    if case.format != "bnb4":
        return None
    from bitsandbytes.functional import QuantState, dequantize_4bit

    packed, absmax, code, blocksize, shape, outer, outer_code, offset, dtype = case.args
    nested = None
    if outer is not None:
        nested = QuantState(outer, code=outer_code, blocksize=256, dtype=torch.float32)
    state = QuantState(absmax, torch.Size(shape), code, blocksize, "nf4", dtype, offset, nested)
    return partial(dequantize_4bit, packed, state)


def _torchao(case: Case) -> Call | None:
    if case.format == "mxfp4" and len(case.args) == 3:
        from torchao.prototype.mx_formats.mx_tensor import to_dtype

        packed, scales, dtype = case.args
        return partial(to_dtype, packed, scales, torch.float4_e2m1fn_x2, 32, dtype)
    if case.format == "nvfp4" and len(case.args) == 4:
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

        packed, scales, outer, dtype = case.args
        tensor = NVFP4Tensor(packed, scales.view(torch.float8_e4m3fn), 16, dtype, outer)
        return lambda: tensor.dequantize(dtype)
    return None


def _comfy_kitchen(case: Case) -> Call | None:
    if case.format != "nvfp4" or len(case.args) == 4:
        return None
    import comfy_kitchen

    packed, scales, outer, dtype, *_ = case.args
    scales = scales.view(torch.float8_e4m3fn)
    return partial(comfy_kitchen.dequantize_nvfp4, packed, outer, scales, dtype)


def _compiled(case: Case) -> Call:
    """Of a library's eager code where there is some, or else of our reference."""
    op = OPS[f"dequantize_{case.format}"]
    args = [*op.named(case.args).values()]
    eager = _diffusers(case) or _torchao(case)
    if eager is None and case.format == "gguf":
        op.reference(args[0][:1], *args[1:])  # uploads the codebooks

    def reference() -> torch.Tensor:
        return op.reference(*args).contiguous()

    torch.compiler.reset()
    return torch.compile(eager or reference, dynamic=False)


# Each gives the call to time, or None if it does not have the format.
CONTENDERS: dict[str, Callable[[Case], Call | None]] = {
    "fusedops": lambda case: partial(case.op, *case.args),
    "fusedops_out": lambda case: partial(case.op.out, *case.args, out=case.op(*case.args)),
    "bitsandbytes": _bitsandbytes,
    "comfy_kitchen": _comfy_kitchen,
    "diffusers": _diffusers,
    "torchao": _torchao,
    "vllm_gguf": _vllm,
    "compile": _compiled,
}
