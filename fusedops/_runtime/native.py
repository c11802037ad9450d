"""Loads the compiled library, which registers the CPU and CUDA kernels."""

from __future__ import annotations

import ctypes
import os
import re
from pathlib import Path

import torch

_OLDEST_TORCH = (2, 11)
_BUILT = Path(__file__).parent.parent / "_built"
KERNEL_FOLDER = _BUILT / "kernels"


def _load() -> ctypes.CDLL:
    # An older torch lacks symbols, and would abort the process instead of raising.
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
        raise ImportError(f"fusedops needs torch 2.11 or later, but found {torch.__version__}")
    path = _BUILT / "libfusedops.so"
    if not path.exists():
        raise ImportError(
            f"fusedops was imported from {_BUILT.parent}, a source tree that is not built. "
            "Run `pip install -e .` in the checkout, or, if fusedops is installed, "
            "start Python from another directory."
        )
    torch.ops.load_library(str(path))
    loaded = ctypes.CDLL(str(path))
    loaded.fusedops_force_path.restype = ctypes.c_bool
    loaded.fusedops_multiplies_bfloat16.restype = ctypes.c_bool
    loaded.fusedops_forced_path.restype = ctypes.c_char_p
    loaded.fusedops_best_cpu_path.restype = ctypes.c_char_p
    loaded.fusedops_stop_recording.restype = ctypes.c_char_p
    loaded.fusedops_codebooks.restype = ctypes.c_void_p
    tape, size = ctypes.c_void_p, ctypes.c_size_t
    loaded.fusedops_prefer_huge_pages.argtypes = ctypes.c_void_p, size
    loaded.fusedops_new_tape.restype = tape
    loaded.fusedops_begin_call.argtypes = tape, ctypes.c_void_p, size
    loaded.fusedops_end_call.argtypes = tape, ctypes.c_bool
    loaded.fusedops_end_call.restype = size
    loaded.fusedops_play_tape.argtypes = tape, size, size
    loaded.fusedops_play_tape.restype = ctypes.c_char_p
    return loaded


library = _load()

# Ops through which C++ calls back into Python.
callbacks = torch.library.Library("_fusedops", "DEF")


def reset_kernels(folder: Path = KERNEL_FOLDER) -> None:
    """Forget the loaded GPU kernels, and look for precompiled ones in `folder`."""
    library.fusedops_set_kernel_folder(os.fsencode(folder))


reset_kernels()
