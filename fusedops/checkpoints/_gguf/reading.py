"""The tensors of GGUF files."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedops._formats.names import GGUF_NAMES, gguf_name
from fusedops._formats.weight import PackedWeight
from fusedops._triton_kernels.facts.formats import BLOCKS

from .._contents import CheckpointError, Contents
from .header import Entry, Header, read_header

_PLAIN = {24: torch.int8, 25: torch.int16, 26: torch.int32, 27: torch.int64, 28: torch.float64}
_PLAIN |= {block.number: getattr(torch, block.dtype) for block in BLOCKS.values() if block.dtype}


def nbytes(entry: Entry) -> int:
    if any(size > 2**33 for size in entry.shape):
        raise ValueError(f"its shape {entry.shape} is impossible")
    if entry.type in _PLAIN:
        return math.prod(entry.shape) * _PLAIN[entry.type].itemsize
    if entry.type not in GGUF_NAMES:
        raise ValueError(f"fusedops does not read {gguf_name(entry.type)}")
    block = BLOCKS[GGUF_NAMES[entry.type]]
    if not entry.shape or entry.shape[-1] % block.elements:
        raise ValueError(f"shape {entry.shape} is not in whole blocks of {block.elements}")
    return math.prod(entry.shape) // block.elements * block.size


def _value(entry: Entry, data: Tensor) -> Tensor | PackedWeight:
    if entry.type in _PLAIN:
        return data.view(_PLAIN[entry.type]).view(entry.shape)
    block = BLOCKS[GGUF_NAMES[entry.type]]
    rows = data.view(*entry.shape[:-1] or [1], entry.shape[-1] // block.elements * block.size)
    weight = PackedWeight.gguf(rows, entry.type)
    return weight if len(entry.shape) > 1 else weight.dequantize()[0]


def _read_tensors(file: Path, header: Header, contents: Contents) -> None:
    size = max(len(header.file.data) - header.start, 0)
    entries = sorted(header.entries, key=lambda entry: entry.offset)
    for at, entry in enumerate(entries):
        is_repeated, contents.files[entry.name] = entry.name in contents.files, file
        with contents.noting_problems(entry.name):
            if is_repeated:
                raise ValueError("it is stored twice")
            end = entry.offset + nbytes(entry)
            if end > size:
                raise ValueError(f"the file is cut: it lacks {end - size} bytes of this tensor")
            # As in llama.cpp. A fork may give a type's number to blocks of another size.
            following = entries[at + 1].offset if at + 1 < len(entries) else None
            is_next = following in (None, end + -end % header.alignment)
            if not is_next or (entry.offset and not at):
                raise ValueError(f"its place does not fit {gguf_name(entry.type)} {entry.shape}")
            data = header.file.tensor(header.start + entry.offset, end - entry.offset)
            contents.entries[entry.name] = _value(entry, data)


def _count(header: Header, key: str, default: int) -> int:
    return value if type(value := header.metadata.get(key)) is int else default


def _with_global_scale(weight: PackedWeight, scale: Any) -> PackedWeight:
    """GGUF's own NVFP4 blocks have no place for it, so their nibbles are put in the usual order."""
    blocks = weight.data.unflatten(-1, (-1, 36))
    scales, halves = blocks[..., :4].flatten(-2), blocks[..., 4:].unflatten(-1, (4, 8))
    codes = torch.cat([halves & 15, halves >> 4], -1).flatten(-3)
    packed = codes[..., ::2] | codes[..., 1::2] << 4
    return PackedWeight.nvfp4(packed, scales.masked_fill(scales == 127, 0) & 127, scale)


def read(parts: Sequence[Path]) -> Contents:
    headers = [read_header(file) for file in parts]
    contents = Contents("GGUF", parts[0], [header.file for header in headers])
    contents.metadata = headers[0].metadata
    for at, (file, header) in enumerate(zip(parts, headers, strict=True)):
        place = _count(header, "split.no", 0), max(_count(header, "split.count", 1), 1)
        if place != (at, len(parts)):
            raise CheckpointError(
                f"{file}: split.no: it is part {place[0] + 1} of {place[1]}, but is named as part "
                f"{at + 1} of {len(parts)}"
            )
        _read_tensors(file, header, contents)
    found = len(contents.files)
    if (count := _count(headers[0], "split.tensors.count", found)) != found:
        contents.problems.append(
            f"{parts[0]}: split.tensors.count: it is {count}, but there are {found}"
        )

    entries = contents.entries
    for name, weight in [*entries.items()]:
        stem = name.removesuffix("weight")
        if (
            isinstance(weight, PackedWeight)
            and weight.format == "NVFP4"
            and stem + "scale" in entries
        ):
            with contents.noting_problems(stem + "scale"):
                entries[name] = _with_global_scale(weight, entries.pop(stem + "scale"))
            entries.pop(stem + "input_scale", None)
    return contents
