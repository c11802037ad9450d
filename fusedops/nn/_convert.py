"""Swapping a model's layers for quantized ones, and back."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch.hub import tqdm  # with a stand-in, where tqdm is not installed
from torch.nn import Module, Parameter

from . import _mixture, _twins
from ._assembled import AssembledLinear
from ._experts import QuantizedExperts
from ._holder import Holder
from ._plan import Plan, refuse_offloaded
from ._recipe import Recipe


def _pretrained(model: Module) -> Any:
    """Our side of transformers, if a part of this model is theirs."""
    kinds = {
        type(own) for module in model.modules() for own in (module, vars(module).get("config"))
    }
    packages = {base.__module__.partition(".")[0] for kind in kinds for base in kind.__mro__}
    return "transformers" in packages and importlib.import_module("._pretrained", __package__)


def _replace(model: Module, path: str, layer: Module) -> Module:
    if path:
        model.set_submodule(path, layer)
    if path.endswith("base_layer"):  # PEFT notes how the weight lies, and merges by that
        for part in model.get_submodule(path.rpartition(".")[0]).modules():
            if hasattr(part, "fan_in_fan_out"):
                vars(part)["fan_in_fan_out"] = _twins.is_transposed(type(layer))
    return model if path else layer


def carry_out(model: Module, plan: Plan, recipe: Recipe, weight_of: Any) -> Module:
    """`weight_of` gives a parameter's values by its name. Each is freed once it is replaced."""
    host = _pretrained(model)
    bar = tqdm(total=len(plan.groups), desc="Quantizing", unit="layer", disable=not recipe.is_named)
    with bar, host.swapping_layers(model) if host else contextlib.nullcontext():
        for paths in plan.groups:
            model = _quantize_group(model, paths, recipe, weight_of)
            bar.update(1)
    if notes := plan.notes + recipe.notes:
        warnings.warn("quantize_model: " + "; ".join(notes), stacklevel=3)
    return model


def _quantize_group(model: Module, paths: list[str], recipe: Recipe, weight_of: Any) -> Module:
    first: Any = model.get_submodule(paths[0])
    prefix = paths[0] and paths[0] + "."
    if names := _mixture.stack_names(first):
        stacks = {name: weight_of(prefix + name) for name in names}
        turned = {
            name: own.mT if _mixture.is_transposed(first) else own for name, own in stacks.items()
        }
        _mixture.pack(
            first, {name: [recipe.pack(prefix + name, own)] for name, own in turned.items()}
        )
        return model
    weight = weight_of(prefix + "weight")
    packed = recipe.pack(paths[0], weight.T if _twins.is_transposed(type(first)) else weight)
    layers = {path: model.get_submodule(path) for path in paths}
    twins = {layer: recipe.twin(layer, packed) for layer in dict.fromkeys(layers.values())}
    for path, layer in layers.items():
        twins[layer]._share_weight(twins[first])
        model = _replace(model, path, twins[layer])
    return model


def quantize_model(
    model: Module,
    dtype: torch.dtype | str = torch.int8,
    *,
    group_size: int | None = None,
    skip: Iterable[str] | str = (),
    experts: bool = False,
    embeddings: bool = False,
    symmetric: bool = True,
    nested: bool = False,
) -> Module:
    """Returns the model, with a QuantizedLinear for each `torch.nn.Linear` and GPT-2 `Conv1D`.

    Adapters' own matrices stay dense. One warning names whatever else does, and says why.

    Args:
        model: changed in place. It may be on the meta device, to be loaded afterwards.
        dtype: a format of `fusedops.pack`, such as "nf4" or "Q4_K"; or int8, float8_e4m3fn or
            float8_e5m2. Where a block does not divide a width, Q4_K becomes Q5_0, Q5_K becomes
            Q5_1, Q6_K becomes Q8_0, and any other becomes int8 per row.
        group_size: input features per scale. With a dtype, by default a whole row.
        symmetric: as in `fusedops.pack`, and so is `nested`.
        skip: names of layers to leave, with shell wildcards, such as "lm_head" or "*.gate".
        experts: also transformers' stacks of experts.
        embeddings: also embeddings, with any output layer that is tied to one.
    """
    recipe = Recipe(dtype, group_size, symmetric, nested)
    plan = Plan(model, skip, experts, embeddings)
    return carry_out(model, plan, recipe, lambda name: model.get_parameter(name).detach())


def dequantize_model(model: Module) -> Module:
    """Returns the model, with the dense layers back in place of quantized ones. Ties are kept."""
    refuse_offloaded(model)
    if any(isinstance(module, Holder) and module._shard for module in model.modules()):
        raise ValueError("model is sharded, but must be whole: dequantize it first")
    in_mixtures = {
        own for module in model.modules() if _mixture.is_packed(module) for own in module.modules()
    }
    for path, module in model.named_modules():
        if isinstance(module, QuantizedExperts) and module not in in_mixtures:
            raise ValueError(
                f"{path or 'model'} is a QuantizedExperts, which torch has no layer for"
            )
    # Frozen, as the packed weights were, where only adapters are trained.
    is_trained = not any(hasattr(module, "base_layer") for module in model.modules())

    for module in [*filter(_mixture.is_packed, model.modules())]:
        _mixture.unpack(module, is_trained)
    for path, layer in [*model.named_modules()]:
        if isinstance(layer, AssembledLinear):
            model = _replace(model, path, layer.dense_twin(is_trained))
    weights: dict[int, Parameter] = {}
    twins: dict[Module, Module] = {}
    for path, layer in [*model.named_modules(remove_duplicate=False)]:
        if isinstance(layer, Holder):
            codes = id(next(iter(layer._tensors().values())))
            if codes not in weights:
                weights[codes] = Parameter(_twins.dense_weight(layer), is_trained)
            if layer not in twins:
                twins[layer] = _twins.dense_twin(layer, weights[codes])
            model = _replace(model, path, twins[layer])
    if host := _pretrained(model):
        host.forget_packing(model)
    return model
