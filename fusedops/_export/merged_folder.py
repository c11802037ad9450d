"""A model's folder as it is, but for the weights that an adapter changes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusedops._formats.weight import PackedWeight, checked_of, constructor_of, options_of
from fusedops._ops.pack import pack, pack_nvfp4
from fusedops._ops.quantize import quantize_dynamic
from fusedops.checkpoints._contents import needed

from . import libraries
from .merging import Merged
from .shards import Item, items_of


def _packer_like(old: PackedWeight) -> Callable[[Tensor], PackedWeight] | None:
    """From float32 to the same format. None if there is no such encoder."""
    constructor, held, group = constructor_of(old), old.tensors, checked_of(old).group
    if constructor == "bnb4":
        nested = "nested_absmax" in held
        return lambda dense: pack(dense, old.format, group_size=group, nested=nested)
    if constructor == "mxfp4":
        return lambda dense: pack(dense, "mxfp4")
    if constructor == "nvfp4":  # it shares this scale with its neighbours
        outer = held["global_scale"].reciprocal().reshape(())
        return lambda dense: pack_nvfp4(dense, outer.to(dense.device))
    dtype, symmetric = held["scales"].dtype, "zero_points" not in held
    if constructor == "affine" and symmetric and dtype.itemsize > 1:
        block = options_of(old)

        def by_blocks(dense: Tensor) -> PackedWeight:
            codes, scales = quantize_dynamic(dense, block, old.q.dtype)
            return PackedWeight.affine(codes, scales, None, block)

        return by_blocks
    bits = checked_of(old).bits if constructor == "pack_quantized" and "g_idx" not in held else 0
    if bits == 4:
        return lambda dense: pack(dense.to(dtype), "int4", group_size=group, symmetric=symmetric)
    if bits == 8 and symmetric and group >= old.shape[-1]:
        return lambda dense: libraries.as_words(pack(dense.to(dtype), "int8"))
    return None


class MergedFolder:
    """All that may be refused is refused here, before `items`."""

    def __init__(self, merged: Merged, dtype: torch.dtype) -> None:
        self._merged, self._dtype, contents = merged, dtype, merged.contents
        self._packers: dict[str, Any] = {}
        for name in merged.changed_as_stored():
            entry = contents.entries[name]
            if isinstance(entry, PackedWeight):
                is_ours = contents.kind in ("compressed-tensors", "bitsandbytes")
                is_int8 = contents.kind == "bitsandbytes" and entry.format == "int8"
                if not is_ours or is_int8 or not (packer := _packer_like(entry)):
                    raise contents.error(name, "fusedops cannot write its format: give a --format")
                self._packers[name] = packer
            else:
                self._packers[name] = None

    def _replacements(self, name: str, device: torch.device) -> dict[str, Tensor]:
        values, entry = self._merged.stored_values(name), self._merged.contents.entries[name]
        if isinstance(entry, Tensor):
            return {name: values.to(entry.dtype)}
        tensors = libraries.tensors_of(self._packers[name](values.to(device)), self._dtype)
        return {name + suffix: tensor for suffix, tensor in tensors.items()}

    def items(self, device: torch.device) -> Iterator[Item]:
        merged, written = self._merged, set[str]()
        files = [
            needed("safetensors").safe_open(path, "pt")
            for path in {*merged.contents.files.values()}
        ]
        places = {key: file for file in files for key in [*file.keys()]}
        for name in needed("tqdm").tqdm(sorted(self._packers), desc="Merging", unit="weight"):
            tensors = self._replacements(name, device)
            for key in tensors.keys() & places.keys() - {name}:
                old = places[key].get_tensor(key)
                if old.numel() == tensors[key].numel():  # such as a scale of rank 0
                    tensors[key] = tensors[key].reshape(old.shape)
            written.update(tensors)
            yield from items_of(tensors)
            merged.contents.release_pages()
        yield from items_of({name: merged.values(name).to(self._dtype) for name in merged.untied})
        for key in sorted(places.keys() - written):
            yield from items_of({key: places[key].get_tensor(key)})
