"""transformers: both of its GGUF loaders, gpt-oss's MXFP4, and block FP8."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import io
import weakref
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fusedops._core.dtypes import FLOAT8, FLOATS, SCALES, WIDE_FLOATS
from fusedops._formats.names import GGUF_NAMES, QUANTIZED_GGUF_TYPES
from fusedops._formats.spelling import from_array
from fusedops._ops.dequantize import dequantize_per_block
from fusedops._ops.packed import dequantize_gguf, dequantize_mxfp4
from fusedops._ops.parameters import block_counts
from fusedops._triton_kernels.facts.formats import BLOCKS

from ._patching import Applied, Patch, has_kernels, prepare_all, sample_bytes, swapping

_TESTED_VERSION = "5.27"


@contextlib.contextmanager
def _in_place_of_numpy() -> Iterator[None]:
    gguf: Any = importlib.import_module("gguf")
    spare: list[Tensor] = []

    def dequantize(data: Any, qtype: int) -> Any:
        if qtype not in QUANTIZED_GGUF_TYPES or not data.flags.c_contiguous or data.size == 0:
            return theirs(data, qtype)
        blocks, block = from_array("data", data).view(torch.uint8), BLOCKS[GGUF_NAMES[qtype]]
        elements, size = block.elements, block.size
        if blocks.shape[-1] % size:
            return theirs(data, qtype)
        # The loader copies each result, and reusing its memory spares most of the page faults.
        count = data.nbytes // size * elements
        buffer = spare.pop() if spare else None
        if buffer is None or len(buffer) < count:
            buffer = dequantize_gguf(blocks, qtype).view(-1)
        else:
            dequantize_gguf(blocks.view(-1), qtype, out=buffer[:count])
        values = buffer[:count].view(*data.shape[:-1], -1).numpy()
        weakref.finalize(values, spare.append, buffer)
        return values

    try:
        with swapping(gguf, "dequantize", dequantize) as theirs:
            yield
    finally:
        spare.clear()


def _write_sample_file(path: Path) -> None:
    """A Llama of no layers, whose one tensor is its embedding."""
    gguf: Any = importlib.import_module("gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("sample")
    writer.add_vocab_size(4)
    blocks, qtype = sample_bytes(4, 144).numpy(), gguf.GGMLQuantizationType.Q4_K
    writer.add_tensor("token_embd.weight", blocks, raw_dtype=qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _probe_loader(host: Any, function: Any) -> Tensor:
    if "dequantize" not in inspect.unwrap(function).__code__.co_varnames:
        raise ValueError("it no longer imports gguf.dequantize")
    model: Any = torch.nn.ModuleDict({"embed_tokens": torch.nn.Embedding(4, 256, device="meta")})
    model.config = SimpleNamespace(model_type="llama", num_hidden_layers=0)
    # The loader draws a progress bar.
    with TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        _write_sample_file(path := Path(folder, "sample.gguf"))
        return function(path, True, model)["tensors"]["embed_tokens.weight"]


def _gguf_blocks(
    host: Any, data: Tensor, ggml_type: int, dtype: torch.dtype = torch.float32
) -> Any:
    is_ours = ggml_type in QUANTIZED_GGUF_TYPES and ggml_type in host.GGML_BLOCK
    if not (is_ours and has_kernels(data) and dtype in WIDE_FLOATS):
        return NotImplemented
    return dequantize_gguf(data.reshape(-1), ggml_type, dtype)


def _mxfp4_experts(
    host: Any, blocks: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.bfloat16, **_: Any
) -> Any:
    is_ours = blocks.dim() == 4 and blocks.shape == (*scales.shape, 16) and dtype in WIDE_FLOATS
    if not (is_ours and blocks.dtype == scales.dtype == torch.uint8 and has_kernels(blocks)):
        return NotImplemented
    # The host retries on the CPU after torch.OutOfMemoryError, which only torch can raise.
    experts, rows, groups = scales.shape
    out = blocks.new_empty((experts, groups * 32, rows), dtype=dtype)
    return dequantize_mxfp4(blocks, scales, transpose=True, out=out)


def _fp8_blocks(weight: Tensor, scales: Tensor, block: list[int], dtype: torch.dtype) -> Any:
    block = [1] * (weight.dim() - 2) + block
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    is_ours = weight.dtype in FLOAT8 and scales.dtype in SCALES and dtype in FLOATS
    fits = (
        list(scales.shape) == block_counts(weight.shape, block) and scales.device == weight.device
    )
    if not (is_ours and fits and has_kernels(weight)):
        return NotImplemented
    return dequantize_per_block(weight, scales, None, block, dtype)


def _fp8_on_load(
    host: Any, self: Any, quantized: Tensor, scales: Tensor, output_dtype: torch.dtype | None = None
) -> Any:
    """The host takes the block size from the scales' shape, which is wrong for ragged blocks."""
    if min(quantized.dim(), scales.dim()) < 2 or 0 in (quantized.numel(), scales.numel()):
        return NotImplemented
    config = getattr(self.hf_quantizer, "quantization_config", None)
    block = [*(getattr(config, "weight_block_size", None) or ())]
    sizes = list(zip(quantized.shape[-2:], scales.shape[-2:], strict=True))
    if len(block) != 2 or block_counts(quantized.shape[-2:], block) != [*scales.shape[-2:]]:
        if any(size % count for size, count in sizes):
            return NotImplemented
        block = [size // count for size, count in sizes]
    dtype = output_dtype or (scales.dtype if scales.dtype in WIDE_FLOATS else torch.bfloat16)
    return _fp8_blocks(quantized, scales, block, dtype)


def _fp8_in_backward(
    host: Any,
    weight: Tensor,
    weight_scale_inv: Tensor,
    block_size: list[int] | None,
    dtype: torch.dtype,
) -> Any:
    if block_size is None or weight_scale_inv.dtype == torch.uint8:
        return NotImplemented
    return _fp8_blocks(weight, weight_scale_inv, list(block_size), dtype)


def _fp8_sample() -> tuple[Tensor, Tensor]:
    return sample_bytes(4, 8).view(torch.float8_e4m3fn), torch.tensor([[1.0, 2.0], [3.0, 5.0]])


_PATCHES = [
    Patch(
        "transformers.modeling_gguf_pytorch_utils",
        "load_gguf_checkpoint",
        "gguf_checkpoint_path, return_tensors, model_to_load, torch_dtype",
        None,
        _probe_loader,
        needs="gguf",
        around=_in_place_of_numpy,
    ),
    Patch(
        "transformers.integrations.gguf.dequant",
        "dequantize",
        "data, ggml_type, dtype",
        _gguf_blocks,
        lambda host, function: function(sample_bytes(4, 144), 12),
        copies=["transformers.integrations.gguf.kernels"],
    ),
    Patch(
        "transformers.integrations.mxfp4",
        "_convert_moe_packed_tensors",
        "blocks, scales, dtype, rows_per_chunk",
        _mxfp4_experts,
        lambda host, function: function(
            sample_bytes(2, 3, 2, 16) * 4, sample_bytes(2, 3, 2) % 3 + 126
        ),
    ),
    Patch(
        "transformers.integrations.finegrained_fp8",
        "Fp8Dequantize._dequantize_one",
        "self, quantized, scales, output_dtype",
        _fp8_on_load,
        lambda host, method: method(host.Fp8Dequantize(None), *_fp8_sample()),
    ),
    Patch(
        "transformers.integrations.finegrained_fp8",
        "_dequantize_fp8_weight",
        "weight, weight_scale_inv, block_size, dtype",
        _fp8_in_backward,
        lambda host, function: function(*_fp8_sample(), [3, 5], torch.float32),
    ),
]


def prepare() -> list[Applied]:
    return prepare_all("transformers", _TESTED_VERSION, _PATCHES)
