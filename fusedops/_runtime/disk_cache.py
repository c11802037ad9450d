"""Compiled kernels on disk. Losing an entry only costs time, so no fault here is an error.

An entry is the SHA-256 of its content, then the content. It appears by renaming, so processes need
no lock and a killed one leaves nothing half written.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

_DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("FUSEDOPS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fusedops")


def entry_path(name: str, dependencies: bytes) -> Path:
    return folder() / f"{name}-{hashlib.sha256(dependencies).hexdigest()[:24]}"


def read(entry: Path) -> bytes | None:
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(entry: Path, content: bytes) -> None:
    partial = entry.with_name(f".{uuid.uuid4().hex}")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(content).digest() + content)
        partial.replace(entry)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
