"""Records a model's step, and checks the replay against the plain step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from fusedops._replay.calls import NotReplayable
from fusedops._replay.recorder import restoring
from fusedops._replay.replay import Replay, Trial, autocast_dtype, record_twice
from fusedops._replay.snapshot import Snapshot

from .attention import Placeholders
from .cache import HeldCache
from .shadow import shadow_of
from .step import Arguments, ReadyStep, StepTensors

# Of the logits, relative. Roundings in 16 bits add up to a few hundredths.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 2e-3, 0.1


class Disagrees(NotReplayable):
    """The replay's logits are off. That may be chance, as when a rounding tips a router."""


class _Forward:
    """The shadow's step on some tensors. It claims that the cache has `width` tokens after it."""

    def __init__(self, shadow: Any, arguments: Arguments, tensors: StepTensors, width: int) -> None:
        self._shadow, self._tensors, self._cache_name = shadow, tensors, arguments.cache_name
        batch, self._tokens = arguments.tensors["input_ids"].shape
        self._checks_drafts = arguments.checks_drafts
        self.placeholders = Placeholders(tensors.length, batch, self._tokens, width)
        self.cache = self.placeholders.cache_like(arguments.cache, tensors.places, tensors.state)
        self._given = arguments._replace(
            cache=self.cache,
            mask=self.placeholders.padding,  # also without padding, so one recording serves both
            growing={
                name: self.placeholders.of(tensor.dtype, len(tensor), width)
                for name, tensor in arguments.growing.items()
            },
            tensors=dict(zip(arguments.tensors, tensors.arguments, strict=True)),
        ).by_name

    def __call__(self) -> Tensor:
        with self.placeholders.in_use():
            outputs = self._shadow(**self._given)
        if outputs.get(self._cache_name) is not self.cache:
            raise NotReplayable("a step returns another cache than it was given")
        update = type(self._shadow)._update_model_kwargs_for_generation
        is_usual = update is GenerationMixin._update_model_kwargs_for_generation
        if len(outputs) > 2 and (self._checks_drafts or not is_usual):
            raise NotReplayable("its next step may need more of its outputs than the logits")
        self._tensors.length.add_(self._tokens)
        return outputs.logits

    @property
    def trial(self) -> Trial:
        return Trial(self, self._tensors.flat, self.placeholders.memory)


def record_step(model: Any, arguments: Arguments, held: HeldCache, tensors: StepTensors) -> Replay:
    """`tensors` hold this step's values. The cache's entries for the new tokens are overwritten."""
    shadow, width = shadow_of(model), (held.length or 1) + arguments.tokens
    other_tensors = tensors._replace(arguments=[*map(torch.zeros_like, tensors.arguments)])
    first = _Forward(shadow, arguments, other_tensors, width + 1)
    second = _Forward(shadow, arguments, tensors, width)
    watched = [shadow, first.cache, second.cache]
    before = Snapshot(watched, lambda tensor: True)
    recording = record_twice(first.trial, second.trial)
    if not before.matches(watched):
        raise NotReplayable("a step changes an attribute of the model or of its cache")
    return Replay(recording)


def check_against_plain(
    model: Any, arguments: Arguments, held: HeldCache, replay: Replay, step: ReadyStep
) -> None:
    """A recording cannot show that the model's attention is what the op computes."""
    written = replay.recording.written_tensors(step.tensors.flat)
    with restoring(written):
        plain = model(**arguments._replace(cache=held.copy()).by_name).logits
    with restoring(written):
        replayed = step.run()
    is_narrow = (autocast_dtype(replay.device) or model.dtype).itemsize == 2
    # Some models rule tokens out with the lowest float.
    plain, replayed = (logits.float().nan_to_num().clamp(min=-1e4) for logits in (plain, replayed))
    sizes = [part.transpose(0, 1).flatten(1).norm(dim=1) for part in (replayed - plain, plain)]
    # Of a draft's tokens, the middle one: roundings alone can change much after a repeated token.
    error = float((sizes[0] / sizes[1].clamp(min=1e-30)).quantile(0.5, interpolation="higher"))
    if not error <= (_TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE):
        raise Disagrees(f"its replayed logits differ from the plain ones by {error:.1%}")
