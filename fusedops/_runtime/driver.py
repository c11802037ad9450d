"""NVIDIA's driver, for the few things that torch does not offer."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_void_p

import torch
from torch import Tensor

_PORTABLE_AND_MAPPED = 3
RELAXED = 2  # the mode of a capture that forbids nothing, to its thread or to others


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


@contextlib.contextmanager
def sparing_captures() -> Iterator[None]:
    """For finalizers: one may run during a CUDA graph's capture, which its calls would spoil."""
    mode = c_int(RELAXED)
    driver().cuThreadExchangeStreamCaptureMode(byref(mode))
    try:
        yield
    finally:
        driver().cuThreadExchangeStreamCaptureMode(byref(mode))


def _free(address: c_void_p) -> None:
    """The driver first waits for the kernels that may still read it."""
    with sparing_captures():
        check(driver().cuMemFreeHost(address))


def pinned(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Bytes in the host's pinned memory, as a CPU's tensor and as this GPU's.

    torch's own allocator would round the size up to a power of two.
    """
    address = c_void_p()
    with torch.cuda.device(device):
        torch.cuda.current_stream().synchronize()  # gives a new thread its context
        check(driver().cuMemHostAlloc(byref(address), c_size_t(size), _PORTABLE_AND_MAPPED))
        memory = (ctypes.c_uint8 * size).from_address(address.value or 0)
        weakref.finalize(memory, _free, address).atexit = False
        described = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }
        exported = type("Pinned", (), {"__cuda_array_interface__": described})()
        exported.memory = memory
        return torch.frombuffer(memory, dtype=torch.uint8), torch.as_tensor(exported, device=device)
