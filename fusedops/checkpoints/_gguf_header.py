"""The `gguf` package's reader, made quick on vocabularies and safe on damaged files."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ._contents import CheckpointError, needed

_LONGEST_ARRAY = 2**22  # many times the largest vocabulary


def _ends_of_strings(data: memoryview, end: int, count: int) -> Iterator[int]:
    for _ in range(count):
        end += 8 + struct.unpack_from("<Q", data, end)[0]
        yield end


@functools.cache
def quick_reader(is_whole: bool = True) -> Any:
    """Unless it is whole, its arrays are empty and it has only `tensor_fields` for tensors.

    The package's own reader makes two memory maps per token, which takes seconds and much memory.
    """
    gguf, numpy = needed("gguf"), needed("numpy")
    kinds = gguf.GGUFValueType

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        def _get_field_parts(self, start: int, raw_type: int) -> Any:
            if raw_type != kinds.ARRAY or (is_whole and self.byte_order == "S"):
                return super()._get_field_parts(start, raw_type)
            data, first = self.data.view(numpy.ndarray), int(start) + 12
            kind, count = struct.unpack_from("<IQ", data, start)
            if count > _LONGEST_ARRAY or kind == kinds.ARRAY:
                raise ValueError("an array in its header is nested, or has over 2^22 elements")
            if kind == kinds.STRING:
                ends = [first, *_ends_of_strings(memoryview(data), first, count)]
                end, parts = ends[-1], (data[ends[at] + 8 : ends[at + 1]] for at in range(count))
            else:
                dtype = numpy.dtype(self.gguf_scalar_to_np[kinds(kind)])
                end = first + count * dtype.itemsize
                parts = data[first:end].view(dtype).reshape(count, 1)
            kept = [*parts] if is_whole else []
            return end - int(start), kept, [*range(len(kept))], [kinds.ARRAY, kinds(kind)]

        def _build_fields(self, start: int, count: int) -> int:
            if self.byte_order == "S" and not is_whole:
                raise ValueError("it is big-endian")
            return super()._build_fields(start, count)

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            self.tensor_fields = fields
            if is_whole:  # a type may be newer than the package
                known = [own for own in fields if own.parts[4][0] in gguf.GGML_QUANT_SIZES]
                super()._build_tensors(start, known)
                self.tensors += [
                    own for own in fields if own.parts[4][0] not in gguf.GGML_QUANT_SIZES
                ]

    return Reader


def open_header(file: Path | str) -> Any:
    try:
        with needed("numpy").errstate(over="raise"):
            return quick_reader(False)(file, "c")  # private pages, so a tensor may be written to
    except (ArithmeticError, LookupError, ValueError, struct.error) as error:
        is_cut = isinstance(error, IndexError | struct.error) or "size" in str(error)
        cause = "it ends inside its header" if is_cut else error
        raise CheckpointError(f"{file}: it is no whole GGUF file: {cause}") from None
