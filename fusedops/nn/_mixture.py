"""transformers' modules of stacked experts, with packed parameters."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from fusedops._parameter.packing import Packing
from fusedops._parameter.products import experts
from fusedops._parameter.tensor import frozen

from . import _migration, _twins
from ._holder import Holder
from ._migration import Joined  # noqa: F401  Pickles name it here.

IMPLEMENTATION = "fusedops"


def is_batched(module: Module) -> bool:
    """It multiplies with `torch.bmm`, and has no hook for another way."""
    kind = vars(module).get("_dense_class") or type(module)
    return kind.__name__ == "Llama4TextExperts" and kind.__module__.startswith("transformers.")


def is_transposed(module: Any) -> bool:
    """Whether its stacks are `[experts, in, out]`."""
    return is_batched(module) or module.is_transposed


def stack_names(module: Any) -> tuple[str, ...]:
    """Those of its two stacks, if it is such a module."""
    if is_batched(module):
        return ("gate_up_proj", "down_proj")
    if not {"config", "has_gate", "has_bias", "is_transposed"} <= vars(module).keys():
        return ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    return names if all(hasattr(module, name) for name in names) else ()


def _hold(module: Any, stacks: Mapping[str, Packing]) -> None:
    kind: Any = type(module)
    module._dense_class, module.__class__ = kind, _twins.mixed(kind, Holder)
    module._hold({name: frozen(stack.savable()) for name, stack in stacks.items()})


def pack(module: Any, stacks: Mapping[str, Packing]) -> None:
    """In place."""
    _hold(module, stacks)
    if not is_batched(module):
        # The model's other modules of experts share its config, and may be dense.
        module._dense_config, module.config = module.config, copy.copy(module.config)
        module.config._experts_implementation_internal = IMPLEMENTATION


def upgrade(module: Module) -> None:
    if "_dense_config" in vars(module) and not isinstance(module, Holder):
        _hold(module, _migration.pickled_stacks(module))


def unpack(module: Any) -> None:
    """Once its stacks are dense."""
    module.__class__ = module._dense_class
    _twins.forget_keys(module)
    if not is_batched(module):
        module.config = vars(module).pop("_dense_config")


def _project(module: Any, name: str, x: Tensor, ids: Tensor) -> Tensor:
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return experts(x, getattr(module, name), module.is_transposed, ids, bias).flatten(0, 1)


def activations(module: Any, x: Tensor, ids: Tensor) -> Tensor:
    """What enters the second stack: a row for each choice."""
    inner = _project(module, "gate_up_proj" if module.has_gate else "up_proj", x, ids)
    return module._apply_gate(inner) if module.has_gate else module.act_fn(inner)


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    upgrade(module)
    inner = activations(module, hidden_states, top_k_index).unflatten(0, top_k_index.shape)
    outer = _project(module, "down_proj", inner, top_k_index)
    if getattr(module, "has_post_expert_norm", False):
        outer = module._apply_post_expert_norm(outer, top_k_index.flatten())
    weighted = outer.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)
