"""llama.cpp's files of importance: each weight's mean squared input, by column and expert."""

from __future__ import annotations

import struct
from pathlib import Path

import torch
from torch import Tensor

from .._contents import CheckpointError
from . import reading
from .architectures import ARCHITECTURES, LAYER

_JOINED = {"ffn_gate_exps.weight": "ffn_gate_up_exps.weight"}  # the two halves have one input


def _from_gguf(path: Path) -> dict[str, Tensor]:
    found, entries = {}, reading.read([path]).whole().entries
    for key, sums in entries.items():
        if (name := key.removesuffix(".in_sum2")) != key:
            counts = entries.get(name + ".counts")
            if not (isinstance(sums, Tensor) and isinstance(counts, Tensor) and counts.numel()):
                raise ValueError(f"{name} needs plain sums and counts")
            counts = counts.reshape(-1, 1)
            found[name] = (sums.reshape(len(counts), -1) / counts).where(counts > 0, 1).flatten()
    return found


def _from_older_file(data: bytearray) -> dict[str, Tensor]:
    """A count; then for each weight its name, a number of calls, and that many times its means."""
    found, at = {}, 4
    for _ in range(struct.unpack_from("<I", data)[0]):
        (length,) = struct.unpack_from("<I", data, at)
        name, calls, count = struct.unpack_from(f"<{length}sII", data, at + 4)
        at += 12 + length + 4 * count
        values = torch.frombuffer(data[at - 4 * count : at], dtype=torch.float32, count=count)
        found[name.decode()] = values / max(calls, 1)
    return found


def read(path: Path) -> dict[str, Tensor]:
    """By llama.cpp's names. Each is flat: the columns of one expert after another's."""
    try:
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF"
        found = _from_gguf(path) if is_gguf else _from_older_file(bytearray(path.read_bytes()))
        if not found or not all(((each >= 0) & each.isfinite()).all() for each in found.values()):
            raise ValueError("it needs sums of squares, which are finite")
    except CheckpointError:
        raise
    except (OSError, RuntimeError, ValueError, struct.error) as error:
        raise CheckpointError(f"{path}: it is no imatrix file: {error}") from None
    return found


def renamed(importance: dict[str, Tensor], model_type: str) -> dict[str, Tensor]:
    """By transformers' names. Those that it has no weight for are left out."""
    like = {"mistral": "llama", "mixtral": "llama"}.get(model_type, model_type)
    row = next((row for row in ARCHITECTURES.values() if row.model_type == like), None)
    if row is None:
        raise ValueError(f"llama.cpp's names for {model_type} are not known; calibrate on a text")
    found = {}
    for name, values in importance.items():
        match = LAYER.fullmatch(name)
        key = f"{match[1]}.{_JOINED.get(match[3], match[3])}" if match else name
        stem = key.removesuffix(".weight")
        target = row.names.get(key) or (stem in row.names and row.names[stem] + ".weight")
        if target and not stem.endswith("ssm_out"):  # the converter reorders that one's columns
            found[target.format(match[2] if match else 0)] = values
    return found
