"""What modules with packed parameters share: their state dicts have plain tensors."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fusedops._parameter import sharding
from fusedops._parameter.packing import Packing
from fusedops._parameter.tensor import PackedTensor, assign
from fusedops._parameter.writing import is_alike

from . import _loading, _migration, _settings
from ._offloading import serve_packed
from ._settings import KEY

_shows_parameters = contextvars.ContextVar("shows_parameters", default=False)


@contextlib.contextmanager
def showing_parameters() -> Iterator[None]:
    """For transformers' loaders, which take the keys of a state dict for a model's parameters."""
    token = _shows_parameters.set(True)
    try:
        yield
    finally:
        _shows_parameters.reset(token)


class Holder(Module):
    _is_hf_initialized = True  # transformers' initialisers pass it by
    _dense_class: type[Module] | None = None  # of the module that this one replaced
    # The keys of its state dict. Each is also an empty buffer, for accelerate to assign to.
    _keys: tuple[str, ...] = ()

    def _hold(self, weights: Mapping[str, Any]) -> None:
        vars(self)["_parameters"] = dict.fromkeys(weights) | self._parameters | dict(weights)
        for key in self._keys:
            del self._buffers[key]
        keys = _settings.keys_of(self._packings())
        self._keys = (*(key for named in keys.values() for key in named), KEY)
        self._buffers.update(dict.fromkeys(self._keys))

    def _packings(self) -> dict[str, Packing]:
        """Of this rank, by the names of the parameters that are still packed."""
        found = {name: sharding.local_packing(value) for name, value in self._parameters.items()}
        return {name: packing for name, packing in found.items() if packing}

    def _extras(self) -> dict[str, Any]:
        return {}

    def _packed_state(self) -> dict[str, Tensor]:
        state, packings = dict[str, Tensor](), self._packings()
        for name, keys in _settings.keys_of(packings).items():
            weight, tensors = self._parameters[name], packings[name].tensors
            if sharding.is_distributed(weight):
                tensors = sharding.distributed_tensors(weight, packings[name])
                packings[name] = Packing(sharding.whole_layout(weight, packings[name]), tensors)
            state |= {key: tensors[inner] for key, inner in keys.items()}
        return state and state | {KEY: _settings.serialize(packings, **self._extras())}

    def _assigned(self) -> dict[str, Tensor]:
        """Weights from the tensors that were put in its empty buffers.

        With new settings, or on the meta device, there are none until the last tensor is there.
        """
        given = {key: self._buffers[key] for key in self._keys if self._buffers[key] is not None}
        is_blank = any(packing.device.type == "meta" for packing in self._packings().values())
        is_whole = not (is_blank or KEY in given) or given.keys() >= {*self._keys[:-1]}
        return _loading.weights_in(self, given, "") if is_whole else {}

    def _operands(self) -> tuple[Any, Any]:
        """`self.weight` and `self.bias`, in a fraction of the time."""
        parameters, buffers = self._parameters, self._buffers
        if "weight" not in parameters or "bias" not in parameters:  # parametrized, or a replica
            return self.weight, self.bias
        for key in self._keys:
            if buffers[key] is not None:  # perhaps for this call alone, by `functional_call`
                weight: Any = parameters["weight"]
                weight = self.weight if weight.is_meta else self._assigned().get("weight", weight)
                return weight, parameters["bias"]
        return parameters["weight"], parameters["bias"]

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_parameters", ()):
            is_waiting = name != "bias" and any(
                self._buffers[key] is not None for key in self._keys
            )
            for each, weight in self._assigned().items() if is_waiting else ():
                assign(self._parameters[each], weight)  # type: ignore[arg-type]
                self._buffers.update(dict.fromkeys(self._keys))
            return self._parameters[name]
        if name not in self._keys or self._buffers[name] is not None:
            return super().__getattr__(name)
        if name not in (state := self._packed_state()):
            raise AttributeError(f"{name} is gone, since the weight has become dense")
        return state[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_hf_hook":
            serve_packed(value, self._packings())
        self._check_shard(name, value)
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._check_shard(name, param)
        super().register_parameter(name, param)

    def _check_shard(self, name: str, value: Any) -> None:
        """Where ranks would cut a block, torch has made their shards dense."""
        is_dense_shard = sharding.is_distributed(value) and not sharding.local_packing(value)
        if is_dense_shard and (packing := self._packings().get(name)):
            raise ValueError(
                f"{name} has shape {[*value.shape]}, which {value.device_mesh.size()} ranks cannot "
                f"share in whole blocks of {packing.format}"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _migration.upgrade_layer(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """torch cannot move a subclass that has a view, or that was ever compiled."""
        weights = {name: getattr(self, name) for name in self._parameters}
        packed: dict[str, Any] = {
            name: each for name, each in weights.items() if type(each) is PackedTensor
        }
        for weight in packed.values():
            with torch.no_grad():
                if (moved := fn(weight)) is not weight:
                    assign(weight, moved)
        self._parameters.update(dict.fromkeys(packed))
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters.update(packed)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for weight in [getattr(self, name) for name in self._parameters]:
            if type(weight) is PackedTensor and weight.packing.dense is not None:
                weight.unwrap()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars or _shows_parameters.get():
            return
        packings = self._packings()
        for name, weight in self._parameters.items():
            if name in packings:
                del destination[prefix + name]
            elif type(weight) is PackedTensor:
                destination[prefix + name] = weight.memory()
        destination.update({prefix + key: each for key, each in self._packed_state().items()})

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        (_, missing, _, errors), is_assigning = rest, metadata.get("assign_to_params_buffers")
        absent = [prefix + key for key in self._keys[:-1] if prefix + key not in state]
        missing += absent if len(absent) < len(self._keys) - 1 and prefix + KEY not in state else []
        try:
            weights = _loading.weights_in(self, state, prefix)
        except (RuntimeError, ValueError) as error:
            errors.append(f"{type(self).__name__} {prefix.rstrip('.')!r}: {error}")
            return
        for name, weight in weights.items():
            state[prefix + name] = weight
            ours, theirs = self._packings().get(name), sharding.local_packing(weight)
            if not (is_assigning or (ours and theirs and is_alike(ours, theirs))):
                current = getattr(self, name)  # it has become dense, or takes another format
                assign(current, weight.to(current.device, current.dtype))
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        if weights:
            self._hold({})
