"""transformers' modules of stacked experts, with QuantizedExperts in place of their parameters."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fusedops._formats.weight import PackedWeight

from ._experts import QuantizedExperts

IMPLEMENTATION = "fusedops"


class Joined(torch.nn.ModuleList):
    """Stacks whose outputs lie side by side, as a gate's and an up projection's do."""

    _is_hf_initialized = True

    @property
    def weight(self) -> Tensor:
        return torch.cat([part.weight for part in self], dim=1)  # type: ignore[misc]

    def forward(self, input: Tensor, expert_ids: Tensor, bias: Tensor | None = None) -> Tensor:
        sizes: list[Any] = [part.out_features for part in self]
        biases = [None] * len(self) if bias is None else bias.split(sizes, -1)
        pairs = zip(self, biases, strict=True)
        return torch.cat([part(input, expert_ids, own) for part, own in pairs], dim=-1)


class Batched(Joined):
    """Stands in `torch.bmm` for a stack `[experts, in, out]`.

    Llama 4 gives every token to every expert that way, as zeros unless the router chose it. Those
    get no expert here, so only the chosen experts are read.
    """

    @property
    def shape(self) -> torch.Size:
        parts: list[Any] = [*self]
        outputs = sum(part.out_features for part in parts)
        return torch.Size([parts[0].num_experts, parts[0].in_features, outputs])

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.bmm or kwargs:
            return NotImplemented
        x, stack = args
        experts = torch.arange(len(x), device=x.device)[:, None]
        ids = torch.where((x != 0).any(-1), experts, -1)
        return stack(x.flatten(0, 1), ids.view(-1, 1)).view(*x.shape[:2], stack.shape[2])


def _is_batched(module: Module) -> bool:
    kind = type(module)
    return kind.__name__ == "Llama4TextExperts" and kind.__module__.startswith("transformers.")


def is_transposed(module: Any) -> bool:
    """Whether its stacks are `[experts, in, out]`."""
    return _is_batched(module) or module.is_transposed


def stack_names(module: Any) -> tuple[str, ...]:
    """Those of its two stacks, if it is such a module."""
    if _is_batched(module):
        return ("gate_up_proj", "down_proj")
    if not {"config", "has_gate", "has_bias", "is_transposed"} <= vars(module).keys():
        return ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    return names if all(hasattr(module, name) for name in names) else ()


def is_packed(module: Module) -> bool:
    return bool(stack_names(module)) and "down_proj" in module._modules


def pack(module: Any, stacks: Mapping[str, Sequence[PackedWeight]]) -> None:
    """In place. Each stack is `[experts, out, in]`, in one or more parts."""
    for name, parts in stacks.items():
        dtype = module._parameters.pop(name).dtype
        layers = [QuantizedExperts(part, dtype=dtype) for part in parts]
        layer = layers[0] if len(layers) == 1 else Joined(layers)
        layer = Batched(layers) if _is_batched(module) else layer
        module.add_module(name, layer.train(module.training))
    if _is_batched(module):
        return
    # The model's other modules of experts share its config, and may be dense.
    module._dense_config, module.config = module.config, copy.copy(module.config)
    module.config._experts_implementation_internal = IMPLEMENTATION


def unpack(module: Any, requires_grad: bool) -> None:
    for name in stack_names(module):
        weight = module._modules.pop(name).weight
        weight = weight.mT if is_transposed(module) else weight
        values = weight.clone(memory_format=torch.contiguous_format)
        module.register_parameter(name, Parameter(values, requires_grad))
    if not _is_batched(module):
        module.config = vars(module).pop("_dense_config")


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    def project(name: str, x: Tensor) -> Tensor:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return module._modules[name](x, top_k_index, bias).flatten(0, 1)

    inner = project("gate_up_proj" if module.has_gate else "up_proj", hidden_states)
    inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    outer = project("down_proj", inner.unflatten(0, top_k_index.shape))
    if getattr(module, "has_post_expert_norm", False):
        outer = module._apply_post_expert_norm(outer, top_k_index.flatten())
    weighted = outer.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)
