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

from ._contents import CheckpointError, Contents
from ._gguf_header import open_header

_PLAIN = {24: torch.int8, 25: torch.int16, 26: torch.int32, 27: torch.int64, 28: torch.float64}
_PLAIN |= {block.number: getattr(torch, block.dtype) for block in BLOCKS.values() if block.dtype}


class _Entry:
    def __init__(self, field: Any) -> None:
        *_, sizes, number, offset = field.parts
        self.name, self.shape = field.name, sizes.tolist()[::-1]
        self.number, self.offset = int(number[0]), int(offset[0])

    def nbytes(self) -> int:
        if len(self.shape) > 4 or any(size > 2**33 for size in self.shape):
            raise ValueError(f"its shape {self.shape[:8]} is impossible")
        if self.number in _PLAIN:
            return math.prod(self.shape) * _PLAIN[self.number].itemsize
        if self.number not in GGUF_NAMES:
            raise ValueError(f"fusedops does not read {gguf_name(self.number)}")
        block = BLOCKS[GGUF_NAMES[self.number]]
        if not self.shape or self.shape[-1] % block.elements:
            raise ValueError(f"shape {self.shape} is not in whole blocks of {block.elements}")
        return math.prod(self.shape) // block.elements * block.size

    def value(self, data: Tensor) -> Tensor | PackedWeight:
        if self.number in _PLAIN:
            return data.view(_PLAIN[self.number]).view(self.shape)
        block = BLOCKS[GGUF_NAMES[self.number]]
        rows = data.view(*self.shape[:-1] or [1], self.shape[-1] // block.elements * block.size)
        weight = PackedWeight.gguf(rows, self.number)
        return weight if len(self.shape) > 1 else weight.dequantize()[0]


def _number(reader: Any, key: str, default: int) -> Any:
    field = reader.get_field(key)
    value = default if field is None or len(field.types) > 1 else field.parts[-1].tolist()
    return value[0] if isinstance(value, list) and len(value) == 1 else default


def _read_tensors(file: Path, reader: Any, contents: Contents) -> None:
    data, alignment = reader.data[int(reader.data_offset) :], int(reader.alignment)
    entries = sorted(map(_Entry, reader.tensor_fields), key=lambda entry: entry.offset)
    for at, entry in enumerate(entries):
        is_repeated, contents.files[entry.name] = entry.name in contents.files, file
        with contents.noting_problems(entry.name):
            if is_repeated:
                raise ValueError("it is stored twice")
            end = entry.offset + entry.nbytes()
            if end > len(data):
                raise ValueError(
                    f"the file is cut: it lacks {end - len(data)} bytes of this tensor"
                )
            # As in llama.cpp. A fork may give a type's number to blocks of another size.
            following = entries[at + 1].offset if at + 1 < len(entries) else None
            is_packed = following in (None, end + -end % alignment) and (at or not entry.offset)
            if not is_packed:
                raise ValueError(f"its place does not fit {gguf_name(entry.number)} {entry.shape}")
            # A storage of its own, or torch.save would refuse it beside those of other dtypes.
            contents.entries[entry.name] = entry.value(torch.from_numpy(data[entry.offset : end]))


def _with_global_scale(weight: PackedWeight, scale: Any) -> PackedWeight:
    """GGUF's own NVFP4 blocks have no place for it, so their nibbles are put in the usual order."""
    blocks = weight.data.unflatten(-1, (-1, 36))
    scales, halves = blocks[..., :4].flatten(-2), blocks[..., 4:].unflatten(-1, (4, 8))
    codes = torch.cat([halves & 15, halves >> 4], -1).flatten(-3)
    packed = codes[..., ::2] | codes[..., 1::2] << 4
    return PackedWeight.nvfp4(packed, scales.masked_fill(scales == 127, 0) & 127, scale)


def read(parts: Sequence[Path]) -> Contents:
    contents = Contents("GGUF")
    readers = [open_header(file) for file in parts]
    for at, (file, reader) in enumerate(zip(parts, readers, strict=True)):
        place = _number(reader, "split.no", 0), max(_number(reader, "split.count", 1), 1)
        if place != (at, len(parts)):
            raise CheckpointError(
                f"{file}: split.no: it is part {place[0] + 1} of {place[1]}, but is named as part "
                f"{at + 1} of {len(parts)}"
            )
        _read_tensors(file, reader, contents)
    found = len(contents.files)
    if (count := _number(readers[0], "split.tensors.count", found)) != found:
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
