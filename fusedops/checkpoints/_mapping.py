"""A file in memory, whose pages can be given back."""

from __future__ import annotations

import mmap
from pathlib import Path

import torch
from torch import Tensor

_NO_RESERVE = 0x4000  # without it, Linux refuses to map a file that is larger than its memory


class MappedFile:
    """Its pages are private, so writing to a tensor does not change the file."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.data = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE)
        self._address = self.tensor(0, 1).data_ptr()

    def tensor(self, start: int, length: int) -> Tensor:
        """Bytes with a storage to themselves: torch.save refuses one that has several dtypes."""
        if length == 0:
            return torch.empty(0, dtype=torch.uint8)
        return torch.frombuffer(self.data, dtype=torch.uint8, count=length, offset=start)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and 0 <= tensor.data_ptr() - self._address < len(self.data)

    def release(self) -> None:
        """Pages that were read count as the process's memory until then. Writes are undone."""
        self.data.madvise(mmap.MADV_DONTNEED)
