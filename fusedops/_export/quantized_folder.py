"""A model's folder in a format of compressed-tensors or of bitsandbytes."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from fusedops._formats.weight import PackedWeight
from fusedops._ops.pack import pack, pack_nvfp4
from fusedops.checkpoints._contents import needed
from fusedops.checkpoints._rows import Rows, as_dense_checkpoint
from fusedops.nn import _mixture
from fusedops.nn._linear import is_conv1d
from fusedops.nn._recipe import importance_for

from . import libraries
from .merging import Merged
from .shards import Item, items_of

_GROUPS = {"nvfp4": 16, "mxfp4": 32, "nf4": 64, "fp4": 64}
_NVFP4_LARGEST = 6 * 448
_ROUTERS = ("gate", "router", "shared_expert_gate")


def _layer_of(name: str) -> str:
    return match[0] if (match := re.match(r".*?\.\d+\.", name)) else name


class QuantizedFolder:
    """All that may be refused is refused here, before `items`."""

    def __init__(self, merged: Merged, format: str, dtype: torch.dtype) -> None:
        self._merged, self._format, self._dtype, model = merged, format, dtype, merged.model
        takes_conv1d = format in libraries.BITSANDBYTES
        self._transposed: set[str] = set()
        linear: list[str] = []
        widths: dict[str, int] = {}
        for path, module in model.named_modules():
            if stacks := _mixture.stack_names(module):
                widths |= self._widths_of_stacks(path, module, stacks)
            elif isinstance(module, torch.nn.Linear) or (takes_conv1d and is_conv1d(type(module))):
                linear.append(path)
                self._transposed.update([f"{path}.weight"] * is_conv1d(type(module)))
                is_head = module is model.get_output_embeddings()
                is_plain = type(module) is torch.nn.Linear or is_conv1d(type(module))
                if is_plain and not is_head and path.rpartition(".")[2] not in _ROUTERS:
                    widths[f"{path}.weight"] = module.weight.shape[-1 - is_conv1d(type(module))]
        fits = {name: width for name, width in widths.items() if width % 32 == 0}
        self._group = _GROUPS.get(format)
        if format == "int4":
            self._group = math.gcd(128, *fits.values())
        self._quantized = fits.keys() & merged.tensors.keys()
        if not self._quantized or any(
            not name.endswith(".weight") for name in widths.keys() - fits
        ):
            raise ValueError(
                f"{model.config.model_type} has no layers that {format}'s library takes; "
                "write OUT.gguf from a GGUF file"
            )
        dense = [path for path in linear if f"{path}.weight" not in self._quantized]
        self.config = libraries.config_of(format, self._group, dense, dtype)

    def _widths_of_stacks(self, path: str, module: Any, stacks: tuple[str, ...]) -> dict[str, int]:
        blanks = {f"{path}.{name}": getattr(module, name) for name in stacks}
        if self._format in libraries.BITSANDBYTES:
            raise ValueError("bitsandbytes takes no stacks of experts; use int4")
        if any(tensor.dim() != 2 for tensor in self._on_disk(blanks).values()):
            raise ValueError(
                "compressed-tensors takes no experts that are stored as stacks; "
                "write OUT.gguf from a GGUF file"
            )
        return {name: blank.shape[-1] for name, blank in blanks.items()}

    def _on_disk(self, tensors: dict[str, Any]) -> dict[str, Tensor]:
        """With the names and shapes of the model's checkpoints, such as a weight per expert."""
        return revert_weight_conversion(self._merged.model, tensors)

    def _dense(self, name: str) -> Tensor:
        tensor = self._merged.tensors[name]
        is_narrowed = isinstance(tensor, Rows) and (tensor.is_packed or name in self._quantized)
        dtype = self._dtype if is_narrowed else tensor.dtype
        if name in self._merged.changed:
            return self._merged.values(name).to(dtype)
        return tensor.dense(dtype) if isinstance(tensor, Rows) else tensor

    def _packed(self, dense: Tensor, importance: Tensor | None, largest: float) -> PackedWeight:
        if self._format == "nvfp4":
            # vLLM joins a layer's products, so they share a scale. A power of two inverts exactly.
            exponent = math.ceil(math.log2(max(largest, 2.0**-60) / _NVFP4_LARGEST))
            return pack_nvfp4(dense, dense.new_full((), 2.0**exponent, dtype=torch.float32))
        weight = pack(dense, self._format, group_size=self._group, importance=importance)
        return libraries.as_words(weight) if self._format == "int8" else weight

    def _quantized_items(
        self, names: list[str], importance: dict[str, Tensor], device: torch.device
    ) -> Iterator[Item]:
        dense = {name: self._dense(name) for name in names}
        dense |= {name: dense[name].T for name in self._transposed.intersection(dense)}
        sizes = {
            name: float(torch.stack(values.aminmax()).abs().max()) for name, values in dense.items()
        }
        for name in (name for name, size in sizes.items() if not math.isfinite(size)):
            raise self._merged.contents.error(name, "it has values that are not finite")
        known = {
            name: importance_for(importance, name, values.shape) for name, values in dense.items()
        }
        # Two rows of each go through the same renaming, and the cut between gate and up.
        rows = {
            name: weights[..., None, :].expand(*dense[name].shape[:-2], 2, -1)
            for name, weights in known.items()
            if weights is not None
        }
        weights = {name: values[0] for name, values in self._on_disk(rows).items()}
        for name, values in self._on_disk(dense).items():
            packed = self._packed(values.to(device), weights.get(name), max(sizes.values()))
            tensors = libraries.tensors_of(packed, self._dtype)
            yield from items_of({name + suffix: part for suffix, part in tensors.items()})

    def items(self, importance: dict[str, Tensor], device: torch.device) -> Iterator[Item]:
        merged = self._merged
        layers = [[*names] for _, names in itertools.groupby(sorted(merged.tensors), _layer_of)]
        for names in needed("tqdm").tqdm(layers, desc="Quantizing", unit="part"):
            quantized = [name for name in names if name in self._quantized]
            yield from self._quantized_items(quantized, importance, device)
            rest = {name: self._dense(name) for name in names if name not in quantized}
            yield from items_of(self._on_disk(rest))
            merged.contents.release_pages()
        # Such as layers that draft tokens, which other engines use.
        stored = as_dense_checkpoint(merged.contents)[0]
        for name in sorted(merged.arranged.unexpected & stored.keys()):
            rows = stored[name]
            yield from items_of({name: rows.dense(self._dtype) if isinstance(rows, Rows) else rows})
