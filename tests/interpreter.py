"""Runs the C++ launcher's GPU launches on CPU tensors, in Triton's interpreter.

So CI checks the real choice of kernel and the real arguments, not a Python copy of that logic.
TRITON_INTERPRET=1 must be set before this is imported.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from fusedops.runtime.native import callbacks
from fusedops.triton_kernels import compiler, signatures, tiles, variants

_NUMPY_TYPES = {"i32": "i4", "u32": "u4", "u64": "u8", "fp32": "f4", "fp64": "f8"}


def _signature(name):
    variant = variants.parse(name)
    tile = tiles.tile_of(variant)
    # The interpreter's own cast to bfloat16 does not round to nearest even.
    return signatures.signature_of(variant, tile, native_bf16=False), tile


def _numpy_type(kind):
    return np.dtype("u8" if kind.startswith("*") else _NUMPY_TYPES[kind])


def _widths(kind):
    return str(_numpy_type(kind).itemsize) if isinstance(kind, str) else "".join(map(_widths, kind))


def _argument(kind, slots):
    if isinstance(kind, tuple):
        return tuple(_argument(part, slots) for part in kind)
    data = np.array([next(slots)], np.int64).view(_numpy_type(kind))[:1]
    triton_type = tl.str_to_ty(kind, None)
    return tl.tensor(TensorHandle(data, triton_type), triton_type)


def _image(name, architecture):
    signature, tile = _signature(name)
    image = compiler.pack_image(signature, tile, "-", 0, _widths(signature.types.values()), b"")
    return torch.frombuffer(bytearray(image), dtype=torch.uint8)


def _interpret(name, programs, values):
    signature, _ = _signature(name)
    slots = iter(values)
    arguments = {key: _argument(kind, slots) for key, kind in signature.types.items()}
    with np.errstate(all="ignore"):
        signature.function[(programs,)](**arguments, **signature.constants)


callbacks.define("interpreter_image(str variant, int architecture) -> Tensor")
callbacks.impl("interpreter_image", _image, "CompositeExplicitAutograd")
callbacks.define("interpret(str variant, int programs, int[] arguments) -> ()")
callbacks.impl("interpret", _interpret, "CompositeExplicitAutograd")
