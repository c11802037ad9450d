"""A GGUF file's tensors under transformers' names, by way of its two loaders' own tables."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy
import torch
from torch import Tensor
from transformers import modeling_gguf_pytorch_utils as by_numpy

from fusedops.checkpoints._contents import needed
from fusedops.checkpoints._rows import Rows, Source
from fusedops.nn import _mixture

from ._patching import swapping


def _conversions(architecture: str, config: Any) -> list[Any] | None:
    try:
        from transformers.integrations.gguf import utils
    except ImportError:  # a release with one loader
        return None
    is_known = utils.is_gguf_arch_supported(architecture)
    return utils.get_gguf_conversion_mapping(architecture, config) if is_known else None


def _take_experts(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """The host's own code for these copies them into dense tensors."""
    found = {}
    for path, module in model.named_modules():
        if not (names := _mixture.stack_names(module)) or not (
            layer := re.search(r"\.(\d+)\.", f".{path}")
        ):
            continue
        for name, (kind, suffix) in [
            (name, own) for name in names for own in (("weight", ""), ("bias", "_bias"))
        ]:
            stem = name.removesuffix("_proj")
            for halves in ([stem], stem.split("_")):
                keys = [f"blk.{layer[1]}.ffn_{half}_exps.{kind}" for half in halves]
                if all(key in tensors for key in keys):
                    parts = [tensors.pop(key) for key in keys]
                    is_side_by_side = module.is_concatenated or len(parts) == 1
                    whole = (
                        torch.cat(parts, 1)
                        if is_side_by_side
                        else torch.stack(parts, 2).flatten(1, 2)
                    )
                    found[f"{path}.{name}{suffix}"] = (
                        whole.mT if module.is_transposed and not suffix else whole
                    )
    return found


def _as_tensor(values: Any) -> Tensor:
    return (
        values if isinstance(values, Tensor) else torch.from_numpy(numpy.ascontiguousarray(values))
    )


def renamed(
    tensors: dict[str, Tensor], architecture: str, model: Any, conversions: list[Any]
) -> tuple[dict[str, Tensor], list[Any]]:
    """The tensors, and the conversions that they still need."""
    if (own := _conversions(architecture, model.config)) is not None:
        return tensors, own
    gguf, found = needed("gguf"), _take_experts(tensors, model)
    kind = by_numpy.TENSOR_PROCESSORS.get(architecture, by_numpy.TensorProcessor)
    processor = kind(config=model.config.to_dict())
    # The host builds this table anew for each module, which takes seconds.
    with swapping(gguf, "get_tensor_name_map", functools.cache(gguf.get_tensor_name_map)):
        names = by_numpy.get_gguf_hf_weights_map(model, processor)
    for name, tensor in tensors.items():
        # The processors are written for NumPy, but they only reshape and transpose most matrices.
        if tensor.dim() == 2 and not isinstance(tensor, Rows):
            tensor = Rows.of(Source(name, tensor)).float()
        values = tensor if isinstance(tensor, Rows) else tensor.float().numpy()
        result = processor.process(
            weights=values,
            name=name,
            tensor_key_mapping=names,
            parsed_parameters={"tensors": found},
        )
        if result.name in names:
            found[names[result.name]] = _as_tensor(result.weights)
    return found, conversions
