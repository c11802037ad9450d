"""Kernels whose source fusedops.fuser wrote."""

from __future__ import annotations

import linecache
from typing import Any

from .signatures import Signature


def signature_of_source(
    name: str, source: str, types: dict[str, str], alignments: dict[str, int], architecture: int
) -> Signature:
    # Triton reads a function's text through `inspect`, which looks here before it tries a file.
    file = f"<{name}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    module: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, file, "exec"), module)
    return Signature(module["fused"], types, {"ARCH": architecture}, alignments)
