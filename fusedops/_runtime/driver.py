"""NVIDIA's driver, for the few things that torch does not offer."""

from __future__ import annotations

import ctypes
import functools
import weakref
from ctypes import byref, c_size_t, c_void_p

import torch
from torch import Tensor

_PORTABLE_AND_MAPPED = 3


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


def _free(address: c_void_p, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # a kernel may still read it
        driver().cuMemFreeHost(address)


def pinned(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Bytes in the host's pinned memory, as a CPU's tensor and as this GPU's.

    torch's own allocator would round the size up to a power of two.
    """
    address = c_void_p()
    with torch.cuda.device(device):
        torch.cuda.current_stream().synchronize()  # gives a new thread its context
        check(driver().cuMemHostAlloc(byref(address), c_size_t(size), _PORTABLE_AND_MAPPED))
        memory = (ctypes.c_uint8 * size).from_address(address.value or 0)
        weakref.finalize(memory, _free, address, device).atexit = False
        described = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }
        exported = type("Pinned", (), {"__cuda_array_interface__": described})()
        exported.memory = memory
        return torch.frombuffer(memory, dtype=torch.uint8), torch.as_tensor(exported, device=device)
