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

from .cache import count_attending, state_tensors

MOST_TOKENS = 64  # in a step that checks a draft, or takes a prompt
_MOST_PROMPTS = 4  # in a batch. With more, their padding would cost more than Python does


def _lengthened(tensor: Tensor, count: int) -> Tensor:
    return torch.cat([tensor, tensor[..., -1:].expand(*tensor.shape[:-1], count)], -1)


class Arguments(NamedTuple):
    """Those that the loop gives the model's forward, by kind."""

    cache_name: str
    cache: Any
    mask: Tensor | None  # for padding. It grows with each step
    growing: dict[str, Tensor]  # others with a column for each token so far, which it must not read
    tensors: dict[str, Tensor]
    plain: dict[str, Any]
    checks_drafts: bool  # so the loop takes tokens back, and a drafter may read any output

    @classmethod
    def of(cls, given: dict[str, Any], checks_drafts: bool) -> Arguments:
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
        if "input_ids" not in tensors or tensors["input_ids"].dim() != 2:
            raise NotReplayable("a step does not take a row of tokens for each sequence")
        count = tensors["input_ids"].shape[1]
        wide = [
            name for name, value in tensors.items() if value.dim() == 2 and value.shape[1] > count
        ]
        growing = {name: tensors.pop(name) for name in wide}
        return cls(*caches[0], mask, growing, tensors, plain, checks_drafts)

    @property
    def tokens(self) -> int:
        return self.tensors["input_ids"].shape[1]

    def padded(self) -> Arguments:
        """Drafts of similar lengths share a recording. No real token sees those after it."""
        count = self.tokens
        # A GPU's products take as long for two tokens as for eight.
        least = 8 if count > 1 and self.tensors["input_ids"].is_cuda else 1
        size = max(least, 1 << (count - 1).bit_length())
        kept = {"logits_to_keep": size} if "logits_to_keep" in self.plain else {}
        return self._padded_to(size)._replace(plain=self.plain | kept) if size > count else self

    def as_prompt(self) -> Arguments:
        """All short prompts share one recording, so that no later turn waits for another."""
        ids, plain = self.tensors["input_ids"], dict(self.plain)
        is_text = self.tensors.keys() == {"input_ids", "position_ids"} and not self.growing
        is_short = self.tokens <= MOST_TOKENS and len(ids) <= _MOST_PROMPTS
        if not (is_text and is_short and plain.pop("logits_to_keep", None) == 1):
            raise NotReplayable("its prompt is no short text")
        padded = self._padded_to(MOST_TOKENS)
        last = {"logits_to_keep": ids.new_full([1], self.tokens - 1)}
        return padded._replace(tensors=padded.tensors | last, plain=plain)

    def _padded_to(self, size: int) -> Arguments:
        count, more = self.tokens, size - self.tokens
        return self._replace(
            mask=None if self.mask is None else _lengthened(self.mask, more),
            growing={name: _lengthened(value, more) for name, value in self.growing.items()},
            tensors={
                name: _lengthened(value, more) if value.shape[-1:] == (count,) else value
                for name, value in self.tensors.items()
            },
        )

    @property
    def by_name(self) -> dict[str, Any]:
        mask = {} if self.mask is None else {"attention_mask": self.mask}
        return self.growing | self.tensors | self.plain | mask | {self.cache_name: self.cache}

    @property
    def layout(self) -> tuple[Any, ...]:
        tensors = [
            (name, value.shape, value.dtype, value.device) for name, value in self.tensors.items()
        ]
        return self.checks_drafts, *self.growing, *tensors, *self.plain.items()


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

        layers = count_attending(arguments.cache)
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
    """A recording, bound to its tensors. One call of `generate` uses it at a time."""

    tensors: StepTensors
    run: Callable[[], Tensor]  # gives the logits


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
