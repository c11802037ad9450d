"""Remembers a model's recorded steps, and its refusals, for as long as the model stays the same."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from fusedops._parameter.tensor import PackedTensor
from fusedops._replay.replay import Replay
from fusedops._replay.snapshot import Snapshot

from .step import ReadyStep

_MOST_KEPT = 16  # for each model. Each batch size takes one, and drafts up to seven
_IGNORED = ("generation_config", "hf_quantizer")  # attributes that no forward reads


@dataclass
class Outcome:
    """Of recording a step for one layout of its arguments."""

    snapshot: Snapshot
    replay: Replay | None = None
    idle: list[ReadyStep] = field(default_factory=list)  # more than one only after threads met
    refusal: str = ""
    retries: int = 0
    blank_layers: list[Any] = field(default_factory=list)  # for a prompt's empty cache
    watchers: list[Any] = field(default_factory=list)


class Memory:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # so that threads do not record the same step
        self._outcomes: dict[Any, Outcome] = {}  # the last used comes last

    def recall(self, model: Any, key: Any) -> Outcome | None:
        outcome = self._outcomes.pop(key, None)
        is_stale = outcome and outcome.replay and outcome.replay.is_stale()
        if outcome and not is_stale and outcome.snapshot.matches(model):
            self._outcomes[key] = outcome
            return outcome
        if outcome:
            self._outcomes.clear()
        return None

    def keep(self, model: Any, key: Any, replay: Replay | None, **details: Any) -> Outcome:
        is_read = replay.recording.reads if replay else lambda tensor: False
        outcome = Outcome(Snapshot(model, is_read, _IGNORED), replay, **details)
        # A recording holds on to the weights. Moving the model or replacing a layer ends these.
        packings = (weight.packing for weight in model.parameters() if type(weight) is PackedTensor)
        reference = weakref.ref(model)
        outcome.watchers = [
            weakref.ref(held, lambda _: _forget(reference()))
            for held in (*packings, *filter(is_read, model.buffers()))
        ]
        self._outcomes[key] = outcome
        if len(self._outcomes) > _MOST_KEPT:
            del self._outcomes[next(iter(self._outcomes))]
        return outcome


_memories: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()


def _forget(model: Any) -> None:
    if model is not None:
        _memories.pop(model, None)


def memory_of(model: Any) -> Memory:
    return _memories.setdefault(model, Memory())
