"""Compiles the GPU kernels that the wheel does not have, when C++ asks for one."""

from __future__ import annotations

import functools
import hashlib
import os
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from . import disk_cache
from .frames import runs_uncompiled
from .native import callbacks

if TYPE_CHECKING:
    from fusedops._triton_kernels.facts.kernels.row import Tile
    from fusedops._triton_kernels.signatures import Signature

_compiling: dict[str, threading.Lock] = {}  # by kernel
_reasons_given: dict[str, object] = {}
_generated: dict[str, tuple[str, dict[str, str], dict[str, int], int]] = {}


class FallbackWarning(RuntimeWarning):
    """A call takes a slower path than it should, for the reason given. The result is the same."""


os.register_at_fork(after_in_child=_compiling.clear)


@functools.cache
def _toolchain() -> bytes:
    """Everything but the variant that decides a binary. Found without importing Triton."""
    from fusedops._triton_kernels import tiles

    sources = sorted(Path(tiles.__file__).parent.rglob("*.py"))
    return b"".join(path.read_bytes() for path in sources) + triton_version().encode()


def triton_version() -> str:
    import importlib.metadata

    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def add_generated(
    source: str, types: dict[str, str], alignments: dict[str, int], warps: int
) -> int:
    """Makes a fused function's kernel known. C++ asks for it by this number."""
    kernel = (source, types, alignments, warps)
    number = int.from_bytes(hashlib.sha256(repr(kernel).encode()).digest()[:8], "little") >> 1
    _generated[f"fused-source={number}"] = kernel
    return number


def tile_of(name: str, architecture: int) -> Tile:
    from fusedops._triton_kernels import tiles
    from fusedops._triton_kernels.facts import variants

    if name in _generated:
        return tiles.Tile(_generated[name][3], 0)
    return tiles.tile_of(variants.parse(name), architecture)


def signature_of(name: str, architecture: int) -> Signature:
    """Imports Triton."""
    from fusedops._triton_kernels import generated, signatures
    from fusedops._triton_kernels.facts import variants

    if name in _generated:
        return generated.signature_of_source(name, *_generated[name][:3], architecture)
    return signatures.signature_of(variants.parse(name), tile_of(name, architecture), architecture)


def _compile(name: str, architecture: int) -> bytes:
    from fusedops._triton_kernels.compiler import compile_image

    return compile_image(
        signature_of(name, architecture), tile_of(name, architecture), architecture
    )


def image_of(name: str, architecture: int) -> bytes:
    """A variant's launchable image, from the disk cache or from Triton."""
    dependencies = _toolchain() + repr(tile_of(name, architecture)).encode()
    entry = disk_cache.entry_path(f"{name}-sm_{architecture}", dependencies)
    # Threads that want the same kernel then find it on disk.
    with _compiling.setdefault(name, threading.Lock()):
        image = disk_cache.read(entry)
        if image is None:
            image = _compile(name, architecture)
            disk_cache.write(entry, image)
    return image


@runs_uncompiled
def _answer_request(name: str, architecture: int) -> torch.Tensor:
    # The stable ABI drops an exception's text, so the reason travels in the answer.
    try:
        answer = image_of(name, architecture)
    except ImportError as error:
        answer = f"error: Triton 3.6 or later cannot be imported ({error})".encode()
    except Exception as error:
        answer = f"error: Triton could not compile it ({type(error).__name__}: {error})".encode()
    return torch.frombuffer(bytearray(answer), dtype=torch.uint8)


def _warn_once(reason: str, message: str) -> None:
    token = object()
    if _reasons_given.setdefault(reason.partition("(")[0], token) is token:
        warnings.warn(f"fusedops {message}: {reason}", FallbackWarning, stacklevel=4)


def warn_of_reference(name: str, reason: str) -> None:
    _warn_once(reason, f"runs its slow reference in place of the kernel {name}")


def _warn_of_unusable_binary(name: str, reason: str) -> None:
    _warn_once(reason, f"compiles its kernels anew, since it cannot use the shipped {name}")


def _release_cached_memory(device: int) -> None:
    """The driver needs memory to load a kernel, and cannot take it from torch's cache."""
    with torch.cuda.device(device):
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.empty_cache()


for _schema, _function in [
    ("compile(str variant, int architecture) -> Tensor", _answer_request),
    ("warn_of_reference(str variant, str reason) -> ()", warn_of_reference),
    ("warn_of_unusable_binary(str variant, str reason) -> ()", _warn_of_unusable_binary),
    ("release_cached_memory(int device) -> ()", _release_cached_memory),
]:
    callbacks.impl(callbacks.define(_schema), _function, "CompositeExplicitAutograd")
