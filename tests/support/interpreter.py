"""Runs the C++ launcher's GPU launches on CPU tensors, in Triton's interpreter.

So CI checks the real choice of kernel and the real arguments, not a Python copy of that logic.
TRITON_INTERPRET=1 must be set before this is imported.
"""

import dataclasses
import io
import operator
import traceback

import fuse_oracle
import instructions
import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from fusedops._runtime import jit
from fusedops._runtime.native import callbacks
from fusedops._triton_kernels import compiler

tiled_for = 90  # the architecture
_NUMPY_TYPES = {"i32": "i4", "i64": "i8", "u32": "u4", "u64": "u8", "fp32": "f4", "fp64": "f8"}


def _fused_multiply_add(builder, a, b, c):
    """The interpreter rounds the product. float64 holds a product of two float32 exactly.

    The sum is rounded to odd, so that rounding it again to float32 does no harm.
    """
    product, addend = a.data.astype(np.float64) * b.data, c.data.astype(np.float64)
    result = product + addend
    lost = (product - (result - (result - product))) + (addend - (result - product))
    moves = np.isfinite(lost) & (lost != 0) & (result.view(np.int64) % 2 == 0)
    if c.data.dtype == np.float32:
        result = np.where(moves, np.nextafter(result, lost * np.inf), result)
    return interpreter.TensorHandle(result.astype(c.data.dtype), c.dtype.scalar)


def _splat(builder, block_type, scalar):
    """The interpreter would give a comparison of two scalars the dtype of its operands."""
    return interpreter.TensorHandle(np.full(block_type.shape, scalar.data[0]), scalar.dtype.scalar)


def _patch_once_per_launch(function, patch=interpreter._patch_lang):
    """The interpreter patches all of triton.language on every nested call: most of its time."""
    if function.__module__ not in _patches:
        _patches[function.__module__] = patch(function)
        # For the bounds of a loop. Its own takes `int` of an array, which NumPy now refuses.
        tl.tensor.__index__ = lambda scalar: scalar.handle.data.item()
    return _patches[function.__module__]


def _build_block_type_once(block_type, element, shape, build=tl.block_type.__init__):
    """Every operation builds the type of its result anew: a fifth of the interpreter's time."""
    key = str(element), *map(operator.index, shape)
    if key not in _block_types:
        build(block_type, element, shape)
        _block_types[key] = dict(vars(block_type))
    vars(block_type).update(_block_types[key])


def _from_numpy(function):
    """The interpreter has no libdevice. More precision makes these as good as correctly rounded."""

    def call(*operands):
        operands = tl.broadcast(*operands) if len(operands) == 2 else operands
        first = operands[0].handle
        precise = np.longdouble if first.data.itemsize == 8 else np.float64
        exact = function(*(operand.handle.data.astype(precise).ravel() for operand in operands))
        exact = exact.reshape(first.data.shape)
        handle = interpreter.TensorHandle(exact.astype(first.data.dtype), first.dtype)
        return tl.tensor(handle, operands[0].type)

    return call


def _nearest_int32(values):
    nearest = np.rint(np.nan_to_num(values.handle.data.astype(np.float64)))
    handle = interpreter.TensorHandle(nearest.clip(-(2**31), 2**31 - 1).astype(np.int32), tl.int32)
    return tl.tensor(handle, tl.block_type(tl.int32, values.type.shape))


for _name in ("floor", "ceil", "trunc", "rint", "fmod", "exp", "log", "tanh"):
    setattr(libdevice, _name, _from_numpy(getattr(np, _name)))
for _name, _function in fuse_oracle.LIBRARY.items():
    setattr(libdevice, _name, _from_numpy(_function))
tl.inline_asm_elementwise = instructions.inline_asm_elementwise
libdevice.float2int_rn = _nearest_int32
libdevice.normcdf = _from_numpy(fuse_oracle.normal_cdf)

_patches, _block_types = {}, {}
interpreter._patch_lang = _patch_once_per_launch
tl.block_type.__init__ = _build_block_type_once
interpreter.InterpreterBuilder.create_fma = _fused_multiply_add
interpreter.InterpreterBuilder.create_splat = _splat
# Half of the interpreter's time, for assertions that it then skips.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)


def _signature(name):
    # The oldest architecture converts in software. The interpreter's own casts round wrongly.
    signature = jit.signature_of(name, tiled_for)
    constants = signature.constants | ({"ARCH": 75} if "ARCH" in signature.constants else {})
    return signature._replace(constants=constants), jit.tile_of(name, tiled_for)


def _numpy_type(kind):
    return np.dtype("u8" if kind.startswith("*") else _NUMPY_TYPES[kind])


def _widths(kind):
    return str(_numpy_type(kind).itemsize) if isinstance(kind, str) else "".join(map(_widths, kind))


def _argument(kind, buffer):
    if isinstance(kind, tuple):
        parts = [_argument(part, buffer) for part in kind]
        return kind._make(parts) if hasattr(kind, "_make") else tuple(parts)
    width = _numpy_type(kind).itemsize
    buffer.read(-buffer.tell() % width)
    data = np.frombuffer(buffer.read(width), _numpy_type(kind))
    triton_type = tl.str_to_ty(kind, None)
    return tl.tensor(interpreter.TensorHandle(data, triton_type), triton_type)


def _image(name, architecture):
    signature, tile = _signature(name)
    widths = _widths(signature.types.values())
    image = compiler.pack_image(signature, tile, "-", 0, False, widths, b"")
    return torch.frombuffer(bytearray(image), dtype=torch.uint8)


def _interpret(name, programs, values):
    signature, _ = _signature(name)
    buffer = io.BytesIO(bytes(values))
    arguments = {key: _argument(kind, buffer) for key, kind in signature.types.items()}
    _patches.clear()
    instructions.shared_bytes = getattr(signature.constants.get("FORM"), "shared_bytes", 0)
    try:
        with np.errstate(all="ignore"):
            signature.function[(programs,)](**arguments, **signature.constants)
    except Exception:
        traceback.print_exc()  # C++ drops the exception's text
        raise


callbacks.define("interpreter_image(str variant, int architecture) -> Tensor")
callbacks.impl("interpreter_image", _image, "CompositeExplicitAutograd")
callbacks.define("interpret(str variant, int programs, int[] arguments) -> ()")
callbacks.impl("interpret", _interpret, "CompositeExplicitAutograd")
