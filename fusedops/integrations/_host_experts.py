"""Decides which of a mixture's experts stay in the host's memory, when its GPU is too small."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fusedops._parameter.tensor import PackedTensor
from fusedops.nn._mixture import stack_names

_ROOM_TOKENS = 4096  # of a prompt, and of its cache
_BYTES_PER_CHANNEL = 64  # of a token's activations at their peak, among the experts
# Copies of the largest stack on the GPU: one for each of two graphs, and two for a long prompt.
_STAGED, _FEWEST_STAGED = 4, 2


class DoesNotFit(Exception):
    """Its text says why, as a clause."""


class Placement(NamedTuple):
    device: torch.device  # of everything else
    hosted: list[str]  # stacks, in the model's order


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def _stacks_of(model: Any) -> dict[str, dict[str, int]]:
    """By module of packed experts, the bytes of each stack."""
    found = {}
    for path, module in model.named_modules():
        stacks = {f"{path}.{name}": getattr(module, name) for name in stack_names(module)}
        if stacks and all(isinstance(stack, PackedTensor) for stack in stacks.values()):
            found[path] = {name: stack.nbytes for name, stack in stacks.items()}
    return found


def _room_for_a_prompt(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    channels = (getattr(config, "num_key_value_heads", None) or heads) * width
    cache = 2 * config.num_hidden_layers * channels * model.dtype.itemsize
    return _ROOM_TOKENS * (cache + _BYTES_PER_CHANNEL * config.hidden_size)


def _check_host(size: int, budget: float) -> None:
    if size > budget:
        raise DoesNotFit(f"they need {_gigabytes(size)} of the host's {_gigabytes(budget)}")


def within_budgets(model: Any, weights: int, budgets: dict[Any, int]) -> Placement | None:
    """`weights` is the whole model's size, and `budgets` its `max_memory`."""
    stacks, gpus = _stacks_of(model), [place for place in budgets if isinstance(place, int)]
    if not (stacks and gpus):
        return None
    gpu = max(gpus, key=budgets.__getitem__)
    sizes = {name: size for named in stacks.values() for name, size in named.items()}
    rest, largest = weights - sum(sizes.values()), max(sizes.values())
    if (least := rest + _FEWEST_STAGED * largest) > budgets[gpu]:
        raise DoesNotFit(
            f"the rest needs {_gigabytes(least)} of the GPU's {_gigabytes(budgets[gpu])}"
        )
    left, hosted = budgets[gpu] - rest - _STAGED * largest - _room_for_a_prompt(model), []
    for name, size in sizes.items():
        left -= size
        hosted += [name] * (left < 0)
    _check_host(sum(map(sizes.__getitem__, hosted)), budgets.get("cpu", 0))
    return Placement(torch.device("cuda", gpu), hosted)


def as_mapped(model: Any, device_map: dict[str, Any]) -> Placement | None:
    """If the map has packed experts on the CPU, and everything else on one GPU."""
    import psutil  # accelerate needs it too

    stacks = _stacks_of(model)
    sizes = {name: size for named in stacks.values() for name, size in named.items()}
    on_cpu = [name for name, place in device_map.items() if str(place) == "cpu"]
    others = {place for name, place in device_map.items() if name not in on_cpu}
    if not on_cpu or "disk" in others or not {*on_cpu} <= stacks.keys() | sizes.keys():
        return None
    devices = {
        torch.device("cuda", place) if isinstance(place, int) else torch.device(place)
        for place in others
    }
    if len(devices) != 1 or (device := devices.pop()).type != "cuda":
        return None
    hosted = [name for name in sizes if name in on_cpu or name.rpartition(".")[0] in on_cpu]
    _check_host(sum(map(sizes.__getitem__, hosted)), psutil.virtual_memory().available)
    index = torch.cuda.current_device() if device.index is None else device.index
    return Placement(torch.device("cuda", index), hosted)
