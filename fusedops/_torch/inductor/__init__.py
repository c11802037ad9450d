"""Everything that touches `torch._inductor`, which takes seconds to import. This file does not."""

from __future__ import annotations

import functools
import hashlib
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Rewrite:
    """One computation that `backend="fusedops"` replaced.

    Attributes:
        op: the fusedops op that now does it, or "fuse".
        replaced: the ATen ops that did it before, in order.
        source: the line of the model that it came from, if known.
    """

    op: str
    replaced: tuple[str, ...]
    source: str

    def __str__(self) -> str:
        return f"{self.op} replaces {', '.join(self.replaced)}" + (
            self.source and f" at {self.source}"
        )


@functools.cache
def source_digest() -> str:
    """Changes with anything that can change a compiled graph."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


_warned = False


def warn_of_moved_api(error: Exception) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"fusedops does not recognise Inductor in torch {torch.__version__} ({error!r}). "
            "Results stay correct, but its ops may not fuse under torch.compile.",
            RuntimeWarning,
            stacklevel=2,
        )


@functools.cache
def _register_lowerings() -> bool:
    try:
        from . import lowerings

        lowerings.register()
    except Exception as error:
        warn_of_moved_api(error)
        return False
    return True


def prepare() -> None:
    """Called by every fake kernel, which runs before Inductor sees the op or looks in its cache."""
    if "torch._dynamo" in sys.modules and torch._guards.detect_fake_mode() is not None:
        enable_lowerings()


def enable_lowerings() -> None:
    state = f"{source_digest()}, lowered: {_register_lowerings()}"
    try:
        from torch._inductor import config

        # This setting is part of every cache key. It is per thread, so it is checked each time.
        marked = config.unsafe_marked_cacheable_functions
        if marked.get("fusedops") != state:
            config.unsafe_marked_cacheable_functions = {**marked, "fusedops": state}
    except (ImportError, AttributeError) as error:
        warn_of_moved_api(error)
