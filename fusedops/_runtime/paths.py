"""Seeing and choosing which implementation serves a call."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .native import library

PATHS = ("auto", "precompiled", "jit", "avx512", "avx2", "portable", "reference")

_PREPARING = ("fetch", "route", "arrange")  # kernels that come before a product
_python_kernel = threading.local()


class _Steps(threading.local):
    replayed = 0
    reason: str | None = None
    has_prompt = False


_steps = _Steps()


def note_step(reason: str | None) -> None:
    """Counts a replayed step of `generate`, or notes why one was not."""
    if reason:
        _steps.reason = reason
    else:
        _steps.replayed += 1


def note_prompt() -> None:
    _steps.has_prompt = True


def forced_path() -> str:
    return library.fusedops_forced_path().decode()


def best_cpu_path() -> str:
    return library.fusedops_best_cpu_path().decode()


def quickest_dtype(device: torch.device, has_no_dense_products: Callable[[], bool]) -> torch.dtype:
    """For a model with packed weights. Never float16, in which some models overflow.

    With AVX2 alone our products are twice as quick in bfloat16, and torch's 20 times as slow.
    """
    if device.type == "cuda":
        is_quick = torch.cuda.get_device_capability(device) >= (8, 0)
    elif device.type == "cpu" and best_cpu_path() != "portable":
        is_quick = library.fusedops_multiplies_bfloat16() or has_no_dense_products()
    else:
        is_quick = False
    return torch.bfloat16 if is_quick else torch.float32


class force_path:
    """Send every call, on every thread, down one path. A call that cannot take it raises.

    It takes effect at once. As a context manager it also restores the previous setting.
    FUSEDOPS_PATH in the environment sets the initial value.

    Args:
        path: "precompiled" or "jit" for CUDA tensors; "avx512", "avx2" or "portable" for CPU
            tensors; "reference" for any; "auto" for the fastest that is available.
    """

    def __init__(self, path: str) -> None:
        if path not in PATHS:
            raise ValueError(f"path is {path!r}, but must be one of {', '.join(PATHS)}")
        self._previous = library.fusedops_forced_path()
        library.fusedops_force_path(path.encode())

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        library.fusedops_force_path(self._previous)


def enter_reference(name: str, device: torch.device) -> None:
    """Note a call on a device that C++ never sees, where the reference is the only path."""
    if (path := forced_path()) not in ("auto", "reference"):
        raise RuntimeError(f"{name}: the path is forced to {path}, which cannot run on {device}")
    _python_kernel.line = f"reference {name}"


@dataclass(frozen=True)
class Explanation:
    """What served a call.

    Attributes:
        path: one of `force_path`'s names, or "none" if no kernel had to run.
        variant: the kernel that did the bulk of the work. Names may change between releases.
        kernels: the (path, variant) of every kernel, in order.
        result: what the call returned.
        replayed: how many steps of a model's `generate` were replayed. The kernels within a CUDA
            graph are listed only for the call that captures it.
        not_replayed: why others were not, or None.
        replayed_prompt: whether the pass before those steps was replayed too.
    """

    path: str
    variant: str
    kernels: tuple[tuple[str, str], ...]
    result: Any = field(repr=False, compare=False)
    replayed: int = 0
    not_replayed: str | None = None
    replayed_prompt: bool = False

    def __str__(self) -> str:
        if self.replayed or self.not_replayed:  # its kernels are thousands
            reason = f"; not replayed: {self.not_replayed}" if self.not_replayed else ""
            return f"{self.replayed} steps replayed{reason}"
        return ", then ".join(f"{path}: {variant}" for path, variant in self.kernels) or "no kernel"


def explain(op: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Explanation:
    """Run `op(*args, **kwargs)` and report the path and the variant that served it.

    `op` is a fusedops function, a `torch.ops.fusedops` op or its name, or any function that calls
    some.
    """
    if isinstance(op, str):
        if not hasattr(torch.ops.fusedops, op):
            raise ValueError(f"op is {op!r}, but fusedops has no such op")
        op = getattr(sys.modules["fusedops"], op, None) or getattr(torch.ops.fusedops, op)
        assert callable(op)
    _python_kernel.line = ""
    vars(_steps).clear()
    library.fusedops_start_recording()
    try:
        result = op(*args, **kwargs)
    finally:
        lines = (library.fusedops_stop_recording().decode() + _python_kernel.line).splitlines()
    kernels = tuple((path, variant) for path, variant in map(str.split, lines))
    main = (kernel for kernel in kernels if kernel[1] not in _PREPARING)
    path, variant = next(main, ("none", ""))
    return Explanation(
        path, variant, kernels, result, _steps.replayed, _steps.reason, _steps.has_prompt
    )


def _is_our_command() -> bool:
    """`fusedops` and `python -m fusedops` import the package before any of their code runs."""
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
    return os.path.basename(program) == "fusedops"


try:
    force_path(os.environ.get("FUSEDOPS_PATH") or "auto")
except ValueError as error:
    if _is_our_command():
        sys.exit(f"fusedops: FUSEDOPS_PATH: {error}")
    raise ValueError(f"FUSEDOPS_PATH: {error}") from None
