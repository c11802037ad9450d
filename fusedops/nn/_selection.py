"""Which of a model's layers `quantize_model` swaps, and why others stay dense."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch.nn import Embedding, Linear, Module, Parameter

from fusedops._core.dtypes import WIDE_FLOATS
from fusedops._parameter.sharding import local_packing

from . import _mixture, _twins
from ._holder import Holder
from ._linear import is_conv1d

_SKIPPED = ""  # as a reason that needs no telling
_PACKED = "packed"


def listed(names: Iterable[str], most: int = 3) -> str:
    names = [*names]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def refuse_offloaded(model: Module) -> None:
    for path, module in model.named_modules():
        hook = getattr(module, "_hf_hook", None)
        if any(getattr(member, "offload", False) for member in getattr(hook, "hooks", [hook])):
            raise ValueError(f"{path or 'model'} is offloaded, but its weights must be in memory")


def _adapters_of(model: Module) -> set[Module]:
    """PEFT's tuners name their own layers, and keep trained copies of others."""
    found: set[Module] = set()
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(container := getattr(module, name, None), Module):
                found.update(container.modules())
    return found


def _matches(path: str, pattern: str) -> bool:
    """Its whole name or its end, or those of a parent."""
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


def _has_replaced_forward(layer: Any) -> bool:
    """accelerate replaces it harmlessly, and keeps the one before as `_old_forward`."""
    forward = vars(layer).get("_old_forward", vars(layer).get("forward"))
    return forward is not None and getattr(forward, "__func__", None) is not type(layer).forward


class Selection:
    """`groups` has the paths that share each weight. `ties` are those still to be made."""

    def __init__(
        self,
        model: Module,
        skip: Iterable[str] | str,
        experts: bool,
        embeddings: bool,
        ties: Mapping[str, str] | None = None,
    ) -> None:
        refuse_offloaded(model)
        self._patterns = [skip] if isinstance(skip, str) else list(skip)
        self._experts, self._embeddings, self._adapters = experts, embeddings, _adapters_of(model)
        modules = dict(model.named_modules(remove_duplicate=False))

        holders: dict[int, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            path, _, leaf = name.rpartition(".")
            if parameter.dim() > 1 and leaf in (_mixture.stack_names(modules[path]) or [leaf]):
                shared = model.get_parameter(ties[name]) if ties and name in ties else parameter
                holders.setdefault(id(shared), []).append(path)
        self.groups: list[list[str]] = []
        dense: dict[str, list[str]] = {}
        for paths in {tuple(paths): paths for paths in holders.values()}.values():
            reason = self._reason({path: modules[path] for path in paths})
            if reason is None:
                self.groups.append(paths)
            elif reason:
                dense.setdefault(reason, []).append(paths[-1] or "model")

        self.packed = dense.pop(_PACKED, [])  # the layers that it would take if they were dense
        self.notes = [f"{listed(paths)} left dense ({reason})" for reason, paths in dense.items()]
        for pattern in self._patterns:
            if not any(_matches(path, pattern) for path in modules if _is_layer(modules[path])):
                self.notes.append(f"skip has {pattern!r}, which matches no layer")

    def _reason(self, layers: dict[str, Any]) -> str | None:
        """Why the layers that share one weight stay dense."""
        if any(_matches(path, pattern) for path in layers for pattern in self._patterns):
            return _SKIPPED
        distinct = set(layers.values())
        if distinct & self._adapters:
            return _SKIPPED
        if any(local_packing(value) for layer in distinct for value in layer._parameters.values()):
            return _PACKED
        if any(isinstance(layer, Holder) for layer in distinct):
            return "it was packed before: call dequantize_model first"
        if any(_mixture.stack_names(layer) for layer in distinct):
            return None if self._experts else "they are experts: pass experts=True"
        kinds = {isinstance(layer, Embedding) for layer in distinct if _twins.has_twin(layer)}
        if not kinds:
            is_experts = any(path.endswith("experts") for path in layers)
            return "their way of stacking experts is unknown" if is_experts else _SKIPPED
        if True in kinds and not self._embeddings:
            return "tied to an embedding: pass embeddings=True" if False in kinds else _SKIPPED
        if not all(map(_twins.has_twin, distinct)) or (len(distinct) > 1 and True not in kinds):
            return "another layer shares the weight"
        for layer in distinct:
            if not (_twins.is_plain(type(layer)) or isinstance(layer, Embedding)):
                return f"{type(layer).__name__} may compute something else"
            if _has_replaced_forward(layer):
                return "forward was replaced"
            weight = layer._parameters.get("weight")
            if type(weight) is not Parameter or weight.dtype not in WIDE_FLOATS:
                return "the weight is no plain float parameter"
        return None


def _is_layer(module: Module) -> bool:
    is_matrix = isinstance(module, Embedding | Linear) or is_conv1d(type(module))
    return is_matrix or bool(_mixture.stack_names(module))
