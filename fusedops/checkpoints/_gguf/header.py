"""A GGUF file's header: its metadata, and where its tensors lie.

The `gguf` package's reader takes seconds on a vocabulary, and trusts every count in the file.
"""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any, NamedTuple

from .._contents import CheckpointError, needed
from .._mapping import MappedFile

_MOST_ENTRIES = 2**16  # of keys, and of tensors
_MOST_ELEMENTS = 2**23  # of all arrays together: many times the largest vocabulary
_MOST_BYTES = 2**28  # of all strings together
# By the number of a value's type.
_STRING, _ARRAY, _FLOAT32 = 8, 9, 6
_CODES = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}


class Entry(NamedTuple):
    name: str
    shape: list[int]  # outermost first, as torch has it
    type: int
    offset: int  # from `Header.start`


class Header(NamedTuple):
    file: MappedFile
    metadata: dict[str, Any]
    entries: list[Entry]
    alignment: int
    start: int  # of the tensors' data
    spans: dict[str, slice]  # of each key's value, with its type

    def raw_metadata(self) -> dict[str, bytes]:
        return {key: self.file.data[span] for key, span in self.spans.items()}


class _Cursor:
    def __init__(self, file: MappedFile) -> None:
        self._data, self.at, self._elements = file.data, 0, 0

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        values = struct.unpack_from(layout, self._data, self.at)
        self.at += struct.calcsize(layout)
        return values

    def count(self, code: str, most: int, what: str) -> int:
        (count,) = self.numbers(code)
        if count > most:
            raise ValueError(f"it claims {count} {what}, but the limit is {most}")
        return count

    def strings(self, count: int) -> list[str]:
        data, end, texts = self._data, self.at, []
        for _ in range(count):
            start = end + 8
            end = start + struct.unpack_from("<Q", data, end)[0]
            if end > len(data):
                raise struct.error
            if end > _MOST_BYTES:
                raise ValueError(f"its header is longer than the limit of {_MOST_BYTES} bytes")
            texts.append(data[start:end].decode(errors="replace"))
        self.at = end
        return texts

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind != _STRING and kind not in _CODES:
            raise ValueError(f"a value in its header has the type {kind}")
        return self.strings(count) if kind == _STRING else [*self.numbers(_CODES[kind], count)]

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind == _ARRAY:
            (kind,) = self.numbers("I")
            count = self.count("Q", _MOST_ELEMENTS - self._elements, "more elements of arrays")
            self._elements += count
            return self._values(kind, count)
        (value,) = self._values(kind, 1)
        # The shortest decimal with these bits, so that 1e-05 stays 1e-05.
        return float(str(needed("numpy").float32(value))) if kind == _FLOAT32 else value

    def entry(self) -> Entry:
        (name,) = self.strings(1)
        shape = self.numbers("Q", self.count("I", 4, f"dimensions for {name[:80]}"))
        return Entry(name, [*reversed(shape)], *self.numbers("I"), *self.numbers("Q"))


def _parse(file: MappedFile) -> Header:
    cursor = _Cursor(file)
    if cursor.numbers("s", 4) != (b"GGUF",):
        raise ValueError("it does not start with GGUF")
    (version,) = cursor.numbers("I")
    if version not in (2, 3):
        raise ValueError(f"it has version {version}" if version & 0xFFFF else "it is big-endian")
    tensors, keys = (cursor.count("Q", _MOST_ENTRIES, what) for what in ("tensors", "keys"))
    metadata, spans = {}, {}
    for _ in range(keys):
        (key,) = cursor.strings(1)
        if key in metadata:
            raise ValueError(f"it has {key[:80]} twice")
        start, metadata[key] = cursor.at, cursor.value()
        spans[key] = slice(start, cursor.at)
    entries = [cursor.entry() for _ in range(tensors)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 8 or alignment & alignment - 1:
        raise ValueError("general.alignment must be a power of two, from 8 on")
    return Header(file, metadata, entries, alignment, cursor.at + -cursor.at % alignment, spans)


def read_header(path: Path) -> Header:
    try:
        return _parse(MappedFile(path))
    except (ValueError, struct.error) as error:
        cause = "it ends inside its header" if isinstance(error, struct.error) else error
        raise CheckpointError(f"{path}: it is no whole GGUF file: {cause}") from None
