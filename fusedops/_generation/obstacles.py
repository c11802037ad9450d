"""What rules a replay out before anything is recorded."""

from __future__ import annotations

import types
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as torch_modules
from transformers import DynamicCache

from fusedops._parameter.sharding import is_distributed
from fusedops._runtime import private

from .memory import memory_of

# Hooks from these modules do nothing in a step that is replayed.
_IDLE_HOOKS = ("transformers.utils.output_capturing", "transformers.modeling_utils")


def has_hub_kernel(module: Module) -> bool:
    """Whether the `kernels` library has replaced its forward."""
    return "_kernel_repo" in vars(module)


def _module_obstacle(module: Module, may_be_sharded: bool) -> str | None:
    attributes = vars(module)
    for kind in ("_forward_hooks", "_forward_pre_hooks"):
        for hook in attributes[kind].values():
            if getattr(hook, "__module__", None) not in _IDLE_HOOKS:
                return "has a hook"
    if "_hf_hook" in attributes:
        return "is offloaded by accelerate, or spread over several devices"
    if may_be_sharded and any(map(is_distributed, attributes["_parameters"].values())):
        return "is sharded"
    if attributes.get("_compiled_call_impl"):
        return "is compiled"
    if "forward" in attributes and not has_hub_kernel(module):
        is_usual = attributes["forward"] == types.MethodType(type(module).forward, module)
        return None if is_usual else "has another forward than its class"
    return None


def model_obstacle(model: Module) -> str | None:
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return "all modules have a hook"
    if memory_of(model).refresh(model):  # it had none at its last recording, and is as it was then
        return None
    modules: list[Any] = [model]
    seen = {None, model}
    may_be_sharded = torch.distributed.is_available() and torch.distributed.is_initialized()
    for module in modules:  # it grows meanwhile. `named_modules` would take three times as long
        if reason := _module_obstacle(module, may_be_sharded):
            name = next(name for name, other in model.named_modules() if other is module)
            cause = vars(model).get("_why_experts_are_offloaded")
            return f"{name or 'it'} {reason}" + (f" ({cause})" if cause else "")
        if children := module._modules.values():
            modules += [child for child in children if child not in seen]
            seen.update(children)
    return None


def _cache_obstacle(options: dict[str, Any]) -> str | None:
    names = ("cache", "past_key_values", "cache_params")
    cache = next((options[name] for name in names if options.get(name) is not None), None)
    if cache is None or not options.get("use_cache"):
        return "it runs without transformers' cache"
    if type(cache) is not DynamicCache:
        return f"its cache is a {type(cache).__name__}, and not a DynamicCache"
    if cache.offloading:
        return "its cache is offloaded"
    if any(getattr(layer, "record_past", False) for layer in cache.layers):
        return "its cache keeps past states, to be rolled back"
    return None


def obstacle_to(model: Any, options: dict[str, Any]) -> str | None:
    """Why this call is not replayed, if that is so. `options` are those of the host's loop."""
    settings = options.get("generation_config")
    if settings is None:
        return "the model has a loop of its own"
    if settings.disable_compile:
        return "disable_compile is set"
    if settings.output_attentions or settings.output_hidden_states:
        return "attentions or hidden states are asked for"
    if model.device.type not in ("cpu", "cuda") or options.get("synced_gpus"):
        return "it does not run on one CPU or CUDA device"
    if private.MOVED or private.count_dispatch_modes() or torch.compiler.is_compiling():
        return "torch is tracing or watching its ops"
    return _cache_obstacle(options) or model_obstacle(model)
