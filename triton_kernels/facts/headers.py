"""Write the C++ of these facts to FOLDER/facts/. The build runs this."""

from __future__ import annotations

import argparse
import string
import typing
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any

from . import codes, dtypes, encoders, formats, series
from .kernels import KERNELS
from .rows import MOST_ELEMENTS, Let, Part, Row, Written

_WEIGHT_FIELDS = ("N", "K", "bits", "group", "groups", "row_group", "flags")


def _constant(name: str) -> str:
    return "k" + name.title().replace("_", "")


def _slot(number: int) -> str:
    return _constant(codes.Slot(number).name)


def _set_of(names: tuple[str, ...]) -> str:
    return f"DTypeSet({', '.join(f'DType::{dtypes.TABLE[name][0]}' for name in names)})"


def _dtypes() -> Iterator[str]:
    yield "#define FUSEDOPS_FOR_EACH_DTYPE(X) \\"
    yield " ".join(f"X({cpp}, {name}, {width})" for name, (cpp, width) in dtypes.TABLE.items())
    yield "#define FUSEDOPS_FOR_EACH_DTYPE_SET(X) \\"
    sets = {
        key: value for key, value in vars(dtypes).items() if type(value) is tuple and key[0] != "_"
    }
    yield " ".join(f"X({_constant(key)}, {_set_of(members)})" for key, members in sets.items())


def _codes() -> Iterator[str]:
    for kind in IntEnum.__subclasses__():
        if kind.__module__ == codes.__name__:
            members = ", ".join(f"{_constant(member.name)} = {member.value}" for member in kind)
            yield f"enum {kind.__name__} {{ {members} }};"
    yield f"inline constexpr int kSlotCount = {len(codes.Slot)};"
    yield f"inline constexpr int64_t kMostPackedElements = {MOST_ELEMENTS};"
    for name, value in vars(codes).items():
        if name.isupper():
            yield f"inline constexpr int64_t {_constant(name)} = {value};"


def _blocks() -> Iterator[str]:
    yield "struct alignas(64) Codebooks {"
    for name, (count, size) in formats.CODEBOOKS.items():
        yield f"  int8_t {name.lower()}[{count}][{size}];"
    for name, levels in formats.LEVELS.items():
        yield f"  float {name.lower()}[16] = {{{', '.join(map(str, levels))}}};"
    yield "};"
    for name, block in formats.BLOCKS.items():
        fields = ", ".join(f"{field}[{size}]" for field, size in block.fields.items())
        yield f"struct {name} {{\n  static constexpr int kElements = {block.elements};"
        yield f"  uint8_t {fields};\n}};"
    yield "#define FUSEDOPS_FOR_EACH_BLOCK(X, FLOAT) \\"
    yield " ".join(
        f"FLOAT({dtypes.TABLE[block.dtype][0]})" if block.dtype else f"X({name}, {name.lower()})"
        for name, block in formats.BLOCKS.items()
    )
    families = dict.fromkeys(row.family for row in formats.ROWS.values())
    yield f"#define FUSEDOPS_FOR_EACH_FAMILY(X) {' '.join(f'X({family})' for family in families)}"


def _encoders() -> Iterator[str]:
    yield "inline constexpr Encoder kEncoders[] = {"
    for number, (name, encoder) in enumerate(encoders.ENCODERS.items()):
        scales = dtypes.TABLE.get(encoder.scales, ["Unsupported"])[0]
        fields = [
            f'"{name}"',
            number,
            encoder.bits,
            encoder.group,
            encoder.block_bytes,
            f"DType::{scales}",
        ]
        fields += [encoder.offset, encoders.RANKED.get(name, 0)]
        yield f"  {{{', '.join(map(_text, fields))}u}},"
    yield "};"
    pairs = (f"X({encoder.family}, {at})" for at, encoder in enumerate(encoders.ENCODERS.values()))
    yield f"#define FUSEDOPS_FOR_EACH_ENCODER(X) {' '.join(pairs)}"
    for kind, tables in (("bounds", encoders.BOUNDS), ("trials", encoders.TRIALS)):
        for name, values in tables.items():
            listed = ", ".join(map(str, values))
            yield f"inline constexpr float {_constant(f'{name}_{kind}')}[] = {{{listed}}};"
    yield f"inline constexpr float kGrid = {encoders.GRID};"
    yield f"inline constexpr float kLargestSearched = {encoders.LARGEST_SEARCHED};"


def _series() -> Iterator[str]:
    yield f"#define FUSEDOPS_NORMAL_TAIL {', '.join(f'{term}f' for term in series.NORMAL_TAIL)}"


class _Expression(Written):
    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text

    def up(self, step: Any) -> _Expression:
        return _Expression(f"ceil_div({self}, {_text(step)})")

    def pick(self, chosen: Any, otherwise: Any) -> _Expression:
        return _Expression(f"({self} ? {_text(chosen)} : {_text(otherwise)})")


def _text(value: Any) -> str:
    return str(int(value)) if isinstance(value, int) else str(value)


_OPERATORS = {
    "mul": "times({}, {})",
    "floordiv": "({} / {})",
    "and": "({} && {})",
    "or": "({} || {})",
}
for _name, _sign in dict(
    add="+", sub="-", mod="%", eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">="
).items():
    _OPERATORS[_name] = f"({{}} {_sign} {{}})"
for _name, _form in _OPERATORS.items():
    setattr(_Expression, f"__{_name}__", lambda a, b, f=_form: _Expression(f.format(a, _text(b))))
    setattr(_Expression, f"__r{_name}__", lambda a, b, f=_form: _Expression(f.format(_text(b), a)))


class _Names:
    """The `w` of a formula."""

    def __getattr__(self, name: str) -> Any:
        if name in ("size", "rank", "has"):
            return lambda slot, *dim: _Expression(
                f"binder.{name}({', '.join([_slot(slot), *map(str, dim)])})"
            )
        return _Expression(f"binder.{name}" if name in ("itemsize", "count") else name)


def _applies(part: Part, row: Row) -> str:
    earlier = [other for other in row.parts[: row.parts.index(part)] if other.slot == part.slot]
    return " && ".join(
        [*(f"!{other.when(_Names())}" for other in earlier), _text(part.when(_Names()))]
    )


def _declaration(name: str, value: str) -> str:
    also = f" binder.weight.{name} =" if name in _WEIGHT_FIELDS else ""
    return f"  [[maybe_unused]] const int64_t {name} ={also} {value};"


def _binding(row: Row) -> Iterator[str]:
    yield f"inline void bind_{row.name}(Binder& binder) {{"
    for at, option in enumerate(row.options):
        yield _declaration(option, f"binder.options[{at}]")
    for part in row.parts:
        fields = [
            f'"{part.name}"',
            _set_of(part.dtypes),
            f'"{part.axes}"',
            part.optional,
            part.shared,
        ]
        described = ", ".join(map(_text, fields))
        yield f"  if ({_applies(part, row)}) binder.admit({_slot(part.slot)}, {{{described}}});"
    yield "  binder.find_stack();"
    for axis in "NK" * row.flat:
        yield _declaration(axis, f"binder.weight.{axis}")
    for step in row.steps:
        if isinstance(step, Let):
            yield _declaration(step.name, _text(step.formula(_Names())))
        else:
            pieces = string.Formatter().parse(step.otherwise)
            message = ", ".join(
                f'"{text}"' + (f", {name}" if name else "") for text, name, *_ in pieces
            )
            yield f"  if (!{step.holds(_Names())}) fail({message});"
    for part in row.parts:
        sizes = ", ".join(map(_text, part.sizes(_Names())))
        yield f"  if ({_applies(part, row)}) binder.bind({_slot(part.slot)}, {{{sizes}}});"
    yield "}"


def _formats() -> Iterator[str]:
    for row in formats.ROWS.values():
        yield from _binding(row)
        products = ", ".join(f"{{{', '.join(map(_text, form))}}}" for form in row.products)
        kind = f"std::array<Format::Product, {len(row.products)}>"
        yield f"inline constexpr {kind} k{row.name}Products{{{{{products}}}}};"
    yield "inline constexpr Format kFormats[] = {"
    for number, row in enumerate(formats.ROWS.values()):
        block = row.block
        fields = {
            "name": f'"{row.name}"',
            "decoder": f'"{row.decoder}"',
            "family": f"Family::{row.family}",
            "number": number,
            "bind": f"bind_{row.name}",
            "options": len(row.options),
            "takes_bits": "bits" in row.options,
            **{
                key: getattr(row, key)
                for key in ("least_rank", "flat", "block_axis", "packs_rows", "alignment")
            },
            **{f"decodes_{cell}": cell in row.cells for cell in ("one", "across", "down")},
            "read_by_eight": sum(1 << slot for slot in row.read_by_eight),
            "products": f"k{row.name}Products",
            "block_elements": block.elements if block else 0,
            "block_bytes": block.size if block else 0,
            "has_codebook": bool(block and block.codebook),
        }
        yield f"  {{{', '.join(f'.{key} = {_text(value)}' for key, value in fields.items())}}},"
    yield "};"


def _argument_type(field: Any) -> str:
    if isinstance(field, list):
        return f"std::vector<{_argument_type(field[0])}>"
    if not isinstance(field, str):
        return type(field).__name__
    return "Pointer" if field[0] == "*" else "Real" if field in ("fp32", "{compute}") else "Integer"


def _structs(kind: Any, written: set[type]) -> Iterator[str]:
    """Of some arguments, after those of their parts."""
    if kind is str or kind in written:
        return
    written.add(kind)
    fields = kind()._asdict()
    for field in fields.values():
        yield from _structs(type(field[0] if isinstance(field, list) else field), written)
    yield f"struct {kind.__name__} {{"
    yield from (f"  {_argument_type(field)} {name};" for name, field in fields.items())
    yield f"  void add_to(auto& launch) const {{ launch.add({', '.join(fields)}); }}"
    yield "};"


def _kernels() -> Iterator[str]:
    written: set[type] = set()
    for kind, row in KERNELS.items():
        yield from _structs(row.arguments, written)
        yield f"struct {kind.__name__} {{\n  using Arguments = {row.arguments.__name__};"
        described = []
        for name, annotation in typing.get_type_hints(kind).items():
            default, is_text = row.variant._field_defaults.get(name), annotation is str
            value = (
                "" if default is None else f' = "{default}"' if is_text else f" = {int(default)}"
            )
            yield f"  {'const char*' if is_text else 'int64_t'} {name}{value};"
            described.append(f'{{"{name}", "{"" if default is None else _text(default)}"}}')
        array = f"std::array<Variant::Description, {len(described)}>"
        yield f"  static constexpr {array} kFields{{{{{', '.join(described)}}}}};"
        parts = f'"{kind.__name__.lower()}", kFields, {{{", ".join(row.variant._fields)}}}'
        yield f"  Variant variant() const {{ return {{{parts}}}; }}\n}};"


def write_headers(folder: Path) -> None:
    """Each is included where the C++ types that it uses are known."""
    (folder / "facts").mkdir(parents=True, exist_ok=True)
    for lines in (_dtypes, _codes, _blocks, _encoders, _series, _formats, _kernels):
        path = folder / f"facts/{lines.__name__[1:]}.h"
        text = "\n".join(
            ["// Written by triton_kernels/facts/headers.py.", "#pragma once", *lines(), ""]
        )
        if not path.exists() or path.read_text() != text:  # or everything would be compiled again
            path.write_text(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_headers(parser.parse_args().folder)
