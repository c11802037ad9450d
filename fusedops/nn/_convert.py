"""Swapping a model's layers for quantized ones, and back."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.hub import tqdm  # with a stand-in, where tqdm is not installed
from torch.nn import Module, Parameter

from fusedops._formats import weighted_search
from fusedops._parameter.packing import Packing
from fusedops._parameter.sharding import is_distributed
from fusedops._parameter.tensor import PackedTensor, frozen

from . import _mixture, _twins
from ._experts import QuantizedExperts
from ._holder import Holder
from ._layer import Layer
from ._linear import is_conv1d
from ._recipe import Recipe, importance_for
from ._selection import Selection, listed, refuse_offloaded

_HOSTS = {"transformers": "._pretrained", "diffusers": "._diffusion"}


def _hosts_of(model: Module) -> list[Any]:
    """Our side of each library that a part of this model is from."""
    kinds = {
        type(each) for module in model.modules() for each in (module, vars(module).get("config"))
    }
    packages = {base.__module__.partition(".")[0] for kind in kinds for base in kind.__mro__}
    return [importlib.import_module(_HOSTS[name], __package__) for name in packages & {*_HOSTS}]


def _replace(model: Module, path: str, layer: Module) -> Module:
    if path:
        model.set_submodule(path, layer)
    if path.endswith("base_layer"):  # PEFT notes how the weight lies, and merges by that
        for part in model.get_submodule(path.rpartition(".")[0]).modules():
            if hasattr(part, "fan_in_fan_out"):
                vars(part)["fan_in_fan_out"] = is_conv1d(type(layer))
    return model if path else layer


def _matrices_of(model: Module, path: str) -> tuple[list[str], bool]:
    """The names of a module's weights, and whether they are `[..., in, out]`."""
    module, prefix = model.get_submodule(path), path and path + "."
    if names := _mixture.stack_names(module):
        return [prefix + name for name in names], _mixture.is_transposed(module)
    return [prefix + "weight"], is_conv1d(type(module))


def carry_out(
    model: Module,
    selection: Selection,
    recipe: Recipe,
    weight_of: Any,
    importance: Mapping[str, Tensor] | None = None,
) -> Module:
    """`weight_of` gives a parameter's values by its name. Each is freed once it is replaced."""
    if selection.packed and not selection.groups:
        raise ValueError(
            f"{listed(selection.packed)}: already quantized; call dequantize_model first"
        )
    matrices = [_matrices_of(model, paths[0]) for paths in selection.groups]
    widths = {
        name.removesuffix(".weight"): model.get_parameter(name).shape[-1 - is_transposed]
        for names, is_transposed in matrices
        for name in names
    }
    weights = {} if importance is None else _importance_by_name(model, matrices, recipe, importance)
    if notes := selection.notes + recipe.notes(widths):
        warnings.warn("quantize_model: " + "; ".join(notes), stacklevel=3)
    for host in _hosts_of(model) if selection.groups else ():  # first, in case it is interrupted
        host.note_packing(model, [path for paths in selection.groups for path in paths])
    bar = tqdm(total=len(matrices), desc="Quantizing", unit="layer", disable=not recipe.is_named)
    with bar:
        for paths, (names, is_transposed) in zip(selection.groups, matrices, strict=True):
            packings = {
                name.rpartition(".")[2]: _packed(
                    weight_of(name), is_transposed, recipe, weights.get(name)
                )
                for name in names
            }
            model = put_packed(model, paths, packings)
            bar.update(1)
    return model


def _importance_by_name(
    model: Module,
    matrices: list[tuple[list[str], bool]],
    recipe: Recipe,
    importance: Mapping[str, Tensor],
) -> dict[str, Tensor | None]:
    if recipe.format not in weighted_search.FORMATS:
        raise ValueError(
            f"importance is for {', '.join(weighted_search.FORMATS)}, not {recipe.format}"
        )
    found = {}
    for names, is_transposed in matrices:
        for name in names:
            weight = model.get_parameter(name)
            found[name] = importance_for(
                importance, name, (weight.mT if is_transposed else weight).shape
            )
    if all(values is None for values in found.values()):
        raise ValueError("importance names none of the weights that are to be quantized")
    return found


def _packed(
    dense: Tensor, is_transposed: bool, recipe: Recipe, importance: Tensor | None
) -> Packing:
    """A stack keeps its module's layout. A Conv1D becomes a linear layer, and takes that one's."""
    weight = recipe.pack(dense.mT if is_transposed else dense, importance)
    return Packing.of([weight], dense.dtype, is_transposed and dense.dim() == 3)


def put_packed(model: Module, paths: list[str], packings: dict[str, Packing]) -> Module:
    """Gives these parameters to the modules that share them."""
    layers = {path: model.get_submodule(path) for path in paths}
    if "weight" not in packings:
        _mixture.pack(layers[paths[0]], packings)
        return model
    weight = frozen(packings["weight"].savable())
    twins = {layer: _twins.quantized_twin(layer, weight) for layer in layers.values()}
    for path, layer in layers.items():
        model = _replace(model, path, twins[layer])
    return model


def quantize_model(
    model: Module,
    format: torch.dtype | str = torch.int8,
    *,
    group_size: int | None = None,
    skip: Iterable[str] | str = (),
    experts: bool = False,
    embeddings: bool = False,
    symmetric: bool = True,
    nested: bool = False,
    dtype: torch.dtype | str | None = None,
    importance: Mapping[str, Tensor] | None = None,
) -> Module:
    """Returns the model, with a QuantizedLinear for each `torch.nn.Linear` and GPT-2 `Conv1D`.

    Adapters' own matrices stay dense. One warning, before any change, names whatever else does.

    Args:
        model: changed in place. It may be on the meta device, to be loaded afterwards.
        format: one of `fusedops.pack`, such as "nf4" or "Q4_K"; or int8, float8_e4m3fn or
            float8_e5m2. Where a block does not divide a width, Q4_K becomes Q5_0, Q5_K becomes
            Q5_1, Q6_K becomes Q8_0, and any other becomes int8 per row.
        group_size: input features per scale. With a dtype, by default a whole row.
        symmetric: as in `fusedops.pack`, and so is `nested`.
        skip: layers to leave, or their parents, by their names or the ends of those, with shell
            wildcards: "lm_head", "gate" or "model.layers.[01]".
        experts: also transformers' stacks of experts.
        embeddings: also embeddings, with any output layer that is tied to one.
        dtype: another name for `format`.
        importance: by a weight's name, that of `fusedops.pack`. See `measure_importance`.
    """
    recipe = Recipe(dtype or format, group_size, symmetric, nested)
    selection = Selection(model, skip, experts, embeddings)
    return carry_out(
        model, selection, recipe, lambda name: model.get_parameter(name).detach(), importance
    )


def dequantize_model(model: Module) -> Module:
    """Returns the model, with the dense layers back in place of quantized ones. Ties are kept."""
    refuse_offloaded(model)
    if any(map(is_distributed, model.parameters())):
        raise ValueError("model is sharded, but must be whole: dequantize it first")
    for module in [*model.modules()]:
        _mixture.upgrade(module)
    for path, module in model.named_modules():
        if isinstance(module, QuantizedExperts):
            raise ValueError(
                f"{path or 'model'} is a QuantizedExperts, which torch has no layer for"
            )
    # Frozen, as the packed weights were, where only adapters are trained.
    is_trained = not any(hasattr(module, "base_layer") for module in model.modules())
    weights: dict[int, Parameter] = {}
    twins: dict[Module, Module] = {}

    def dense(weight: Any, is_transposed: bool = False) -> Any:
        if id(weight) not in weights:
            values = weight.decoded() if type(weight) is PackedTensor else weight.detach()
            values = values.T.contiguous() if is_transposed else values
            weights[id(weight)] = Parameter(values, is_trained or weight.requires_grad)
        return weights[id(weight)]

    held = [*model.parameters()]  # alive, so that no new tensor gets the id of one
    for path, module in [*model.named_modules(remove_duplicate=False)]:
        if isinstance(module, Layer):
            weight = dense(module.weight, is_conv1d(module._dense_class))
            model = _replace(
                model, path, twins.setdefault(module, _twins.dense_twin(module, weight))
            )
            continue
        for name, parameter in module._parameters.items():
            if type(parameter) is PackedTensor:
                module._parameters[name] = dense(parameter)
        if isinstance(module, Holder):
            _mixture.unpack(module)
    del held
    for host in _hosts_of(model):
        host.forget_packing(model)
    return model
