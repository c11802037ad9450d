"""Writes a GGUF file like another, with other types or values for its tensors."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import torch
from torch import Tensor

from fusedops._formats.names import GGUF_NAMES
from fusedops._ops.pack import pack
from fusedops._triton_kernels.facts.encoders import ENCODERS
from fusedops._triton_kernels.facts.formats import BLOCKS
from fusedops.checkpoints._contents import Contents, needed
from fusedops.checkpoints._gguf.header import Entry, read_header
from fusedops.checkpoints._gguf.reading import nbytes
from fusedops.nn._recipe import importance_for

from .gguf_types import FILE_TYPES, types_for

if TYPE_CHECKING:
    from .merging import Merged  # it imports transformers

_AT_ONCE = 2**24  # weights
_UINT32, _INT32, _FLOAT32, _STRING, _ARRAY = 4, 5, 6, 8, 9
_CONTROL, _USER_DEFINED, _UNUSED = 3, 4, 5  # kinds of tokens
_HEAD, _EMBEDDING = "output.weight", "token_embd.weight"


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(encoded := text.encode())) + encoded


def _array(kind: int, values: list[Any]) -> bytes:
    code = f"<{len(values)}{'i' if kind == _INT32 else 'f'}"
    items = b"".join(map(_string, values)) if kind == _STRING else struct.pack(code, *values)
    return struct.pack("<IIQ", _ARRAY, kind, len(values)) + items


def _vocabulary_of(merged: Merged) -> dict[str, bytes]:
    """The keys that change if the adapter's tokenizer has other tokens."""
    metadata, size = merged.contents.metadata, merged.vocabulary
    old = metadata.get("tokenizer.ggml.tokens", [])
    tokens = [*old[:size], *(f"[PAD{at}]" for at in range(len(old), size))]
    kinds = [*metadata.get("tokenizer.ggml.token_type", [1] * len(old)), *[_UNUSED] * size][:size]
    added = merged.adapter.added_tokens() if merged.adapter else {}
    if size > len(old) and not added:
        raise ValueError("the adapter has more tokens than the model: save its tokenizer beside it")
    for at, token in added.items():
        if at < size and kinds[at] == _UNUSED and tokens[at] != token.content:
            tokens[at], kinds[at] = token.content, _CONTROL if token.special else _USER_DEFINED
    if tokens == old:
        return {}
    changes = {
        "tokenizer.ggml.tokens": _array(_STRING, tokens),
        "tokenizer.ggml.token_type": _array(_INT32, kinds),
    }
    if scores := metadata.get("tokenizer.ggml.scores"):
        changes["tokenizer.ggml.scores"] = _array(_FLOAT32, [*scores, *[-1000.0] * size][:size])
    if (key := f"{metadata['general.architecture']}.vocab_size") in metadata:
        changes[key] = struct.pack("<II", _UINT32, size)
    return changes


class GgufFile:
    """All that may be refused is refused here, before `write`."""

    def __init__(
        self, contents: Contents, format: str | None, merged: Merged | None, has_importance: bool
    ) -> None:
        self._contents, self._merged = contents, merged
        headers = [*map(read_header, dict.fromkeys([contents.path, *contents.files.values()]))]
        self._maps, self._alignment = [header.file for header in headers], headers[0].alignment
        self._stored = {
            entry.name: (header, entry) for header in headers for entry in header.entries
        }
        self._metadata = {
            key: value for key, value in headers[0].raw_metadata().items() if key[:6] != "split."
        }
        entries = {name: entry for name, (_, entry) in self._stored.items()}
        self._changed = self._with_adapter(merged, entries) if merged and merged.adapter else set()
        types: dict[str, str] = {}
        if format:
            shapes = {name: entry.shape for name, entry in entries.items()}
            types = types_for(format, shapes, contents.metadata, has_importance)
            self._metadata["general.file_type"] = struct.pack("<II", _UINT32, FILE_TYPES[format])
            self._metadata["general.quantization_version"] = struct.pack("<II", _UINT32, 2)
        self.entries = [
            entry._replace(type=BLOCKS[types[name]].number) if name in types else entry
            for name, entry in entries.items()
            # The reader has taken NVFP4's scales into their weights.
            if name in contents.entries or name == _HEAD or not format
        ]
        for entry in filter(self._is_encoded, self.entries):
            if (kind := GGUF_NAMES[entry.type]) not in ENCODERS and not BLOCKS[kind].dtype:
                raise contents.error(entry.name, f"fusedops cannot write {kind}: give a --format")

    def _with_adapter(self, merged: Merged, entries: dict[str, Entry]) -> set[str]:
        """Changes the entries and the metadata, and gives the names of the changed tensors."""
        changed = merged.changed_as_stored()
        architecture = merged.contents.metadata["general.architecture"]
        if merged.untied:
            if len(merged.untied) > 1 or architecture in ("gemma", "gemma2") or _HEAD in entries:
                raise ValueError(
                    f"the adapter unties the head, which llama.cpp's {architecture} cannot; "
                    "write a folder"
                )
            entries[_HEAD] = entries[_EMBEDDING]._replace(name=_HEAD)
            changed.add(_HEAD)
        for name in {_EMBEDDING, _HEAD} & entries.keys():
            entries[name] = entries[name]._replace(
                shape=[merged.vocabulary, entries[name].shape[-1]]
            )
        self._metadata |= _vocabulary_of(merged)
        return changed

    def _is_encoded(self, entry: Entry) -> bool:
        return entry.name in self._changed or entry.type != self._stored[entry.name][1].type

    def _header(self) -> bytes:
        parts = [b"GGUF", struct.pack("<IQQ", 3, len(self.entries), len(self._metadata))]
        parts += [_string(key) + value for key, value in self._metadata.items()]
        offset = 0
        for entry in self.entries:
            sizes = len(entry.shape), *reversed(entry.shape), entry.type, offset
            parts.append(_string(entry.name) + struct.pack(f"<I{len(entry.shape)}QIQ", *sizes))
            offset += nbytes(entry) + -nbytes(entry) % self._alignment
        return b"".join(parts)

    def _copied(self, entry: Entry) -> Iterator[Tensor]:
        header, stored = self._stored[entry.name]
        yield from header.file.tensor(header.start + stored.offset, nbytes(stored)).split(_AT_ONCE)

    def _values(self, name: str) -> Any:
        merged: Any = self._merged
        if name not in self._stored:
            return merged.values(*merged.untied)
        return merged.stored_values(name) if name in self._changed else self._contents.entries[name]

    def _encoded(
        self, entry: Entry, importance: Tensor | None, device: torch.device
    ) -> Iterator[Tensor]:
        values, kind = self._values(entry.name), GGUF_NAMES[entry.type]
        if len(entry.shape) == 1:
            values = values[None]
        *stack, height, columns = values.shape
        step = max(_AT_ONCE // columns, 1)
        for at in range(math.prod(stack)):
            matrix, weights = values, importance
            if stack:
                matrix = values.narrow(0, at, 1)
                weights = weights if weights is None or weights.dim() == 1 else weights[at]
            for first in range(0, height, step):
                rows = matrix.narrow(-2, first, min(step, height - first)).to(device)
                rows = rows if isinstance(rows, Tensor) else rows.dequantize()
                if not rows.sum(dtype=torch.float32).isfinite():
                    raise self._contents.error(entry.name, "it has values that are not finite")
                if dtype := BLOCKS[kind].dtype:
                    yield rows.to(getattr(torch, dtype))
                else:
                    yield pack(rows, kind, importance=weights).data

    def _pad(self, file: BinaryIO) -> None:
        file.write(bytes(-file.tell() % self._alignment))

    def write(self, path: Path, importance: dict[str, Tensor], device: torch.device) -> None:
        """`importance` is by the file's names."""
        weights = {
            entry.name: importance_for(importance, entry.name, entry.shape)
            for entry in self.entries
        }
        total = sum(map(nbytes, self.entries))
        bar = needed("tqdm").tqdm(total=total, unit="B", unit_scale=True, desc="Writing")
        with bar, path.open("wb") as file:
            file.write(self._header())
            for entry in self.entries:
                self._pad(file)
                encoded = self._encoded(entry, weights[entry.name], device)
                for piece in encoded if self._is_encoded(entry) else self._copied(entry):
                    bar.update(file.write(piece.cpu().contiguous().view(torch.uint8).numpy().data))
                    for mapped in (*self._maps, *self._contents.maps):
                        mapped.release()
            self._pad(file)
