"""One step of generation: its arguments, and the fixed tensors on which it is replayed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from fusedops._ops.attention import PLACE_WORDS
from fusedops._replay.calls import NotReplayable
from fusedops._replay.snapshot import PLAIN

from .cache import holds_keys, state_tensors


class Arguments(NamedTuple):
    """Those that the loop gives the model's forward, by kind."""

    cache_name: str
    cache: Any
    mask: Tensor | None  # for padding. It grows with each step
    growing: dict[str, Tensor]  # others with a column for each token so far, which it must not read
    tensors: dict[str, Tensor]
    plain: dict[str, Any]

    @classmethod
    def of(cls, given: dict[str, Any]) -> Arguments:
        caches, tensors, plain = [], {}, {}
        for name, value in given.items():
            if isinstance(value, Tensor):
                tensors[name] = value
            elif isinstance(value, Cache):
                caches.append((name, value))
            elif isinstance(value, PLAIN):
                plain[name] = value
            else:
                raise NotReplayable(f"its argument {name} is a {type(value).__name__}")
        mask = tensors.pop("attention_mask", None)
        if len(caches) != 1 or (mask is not None and mask.dim() != 2):
            raise NotReplayable("a step does not take one cache, and a mask for padding or none")
        wide = [name for name, value in tensors.items() if value.dim() == 2 and value.shape[1] > 1]
        growing = {name: tensors.pop(name) for name in wide}
        if "input_ids" not in tensors:
            raise NotReplayable("a step does not take one token for each row")
        return cls(*caches[0], mask, growing, tensors, plain)

    @property
    def by_name(self) -> dict[str, Any]:
        mask = {} if self.mask is None else {"attention_mask": self.mask}
        return self.growing | self.tensors | self.plain | mask | {self.cache_name: self.cache}

    @property
    def layout(self) -> tuple[Any, ...]:
        tensors = [
            (name, value.shape, value.dtype, value.device) for name, value in self.tensors.items()
        ]
        return *self.growing, *tensors, *self.plain.items()


class StepTensors(NamedTuple):
    """The inputs of a recorded step."""

    length: Tensor  # of the cache. The step counts it up
    places: Tensor  # where each attending layer's cache is
    arguments: Sequence[Tensor]
    state: Sequence[Tensor]  # of the cache, beside keys and values

    @classmethod
    def like(cls, arguments: Arguments, device: torch.device) -> StepTensors:
        def zeros(tensor: Tensor) -> Tensor:
            return torch.zeros_like(tensor, memory_format=torch.contiguous_format)

        layers = sum(map(holds_keys, arguments.cache.layers))
        with torch.inference_mode(False):  # so that calls in either mode may write to them
            return cls(
                torch.zeros((), dtype=torch.int64, device=device),
                torch.zeros(layers, PLACE_WORDS, dtype=torch.int64, device=device),
                [*map(zeros, arguments.tensors.values())],
                [*map(zeros, state_tensors(arguments.cache))],
            )

    @property
    def flat(self) -> list[Tensor]:
        return [self.length, self.places, *self.arguments, *self.state]


class ReadyStep(NamedTuple):
    """One call of `generate` has it at a time."""

    tensors: StepTensors
    run: Callable[[], Tensor]  # gives the logits


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
