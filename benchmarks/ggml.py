"""llama.cpp's product on the CPU. GGML_LIBRARY names the libggml-base.so of a native build."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_FLOAT32 = 0


class _Memory(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("address", c_void_p), ("leaves_data_out", c_bool)]


@functools.cache
def _function(name: str, *arguments: Any) -> Any:
    library = ctypes.CDLL(str(Path(os.environ["GGML_LIBRARY"]).with_name("libggml-cpu.so")))
    return ctypes.CFUNCTYPE(c_void_p, *arguments)((f"ggml_{name}", library))


def _on_pointers(name: str, *pointers: int) -> Any:
    return _function(name, *[c_void_p] * len(pointers))(*pointers)


@functools.cache
def _backend() -> Any:
    backend = _on_pointers("backend_cpu_init")
    _function("backend_cpu_set_n_threads", c_void_p, c_int)(backend, torch.get_num_threads())
    return backend


def product(blocks: Tensor, ggml_type: int, tokens: int, width: int) -> Callable[[Tensor], Tensor]:
    """On a copy of the blocks as stored. llama.cpp's loader would repack some types."""
    rows = len(blocks)
    memory = torch.empty(blocks.nbytes + 4 * tokens * (rows + width) + 2**20, dtype=torch.uint8)
    context = _function("init", _Memory)(_Memory(len(memory), memory.data_ptr(), False))
    new = _function("new_tensor_2d", c_void_p, c_int, c_int64, c_int64)

    def bytes_of(tensor: int) -> Tensor:
        start = _on_pointers("get_data", tensor) - memory.data_ptr()
        return memory[start : start + _on_pointers("nbytes", tensor)]

    weight, given = new(context, ggml_type, width, rows), new(context, _FLOAT32, width, tokens)
    result = _on_pointers("mul_mat", context, weight, given)
    graph = _on_pointers("new_graph", context)
    _on_pointers("build_forward_expand", graph, result)
    bytes_of(weight).copy_(blocks.flatten())
    inputs, outputs = (
        bytes_of(tensor).view(torch.float32).view(tokens, -1) for tensor in (given, result)
    )

    def call(x: Tensor) -> Tensor:
        inputs.copy_(x)
        _on_pointers("backend_graph_compute", _backend(), graph)
        return outputs

    return call
