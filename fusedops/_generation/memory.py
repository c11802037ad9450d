"""Remembers a model's recorded steps, and its refusals, for as long as the model stays the same."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fusedops._parameter.tensor import PackedTensor
from fusedops._replay.replay import Replay
from fusedops._replay.snapshot import Snapshot

from .step import ReadyStep

_MOST_KEPT = 16  # for each model. Each batch size takes one, and drafts up to seven
_IGNORED = ("generation_config", "hf_quantizer")  # attributes that no forward reads


@dataclass
class Outcome:
    """What came of recording a step for one layout of its arguments: a replay, or a refusal."""

    replay: Replay | None = None
    idle: list[ReadyStep] = field(default_factory=list)  # more than one only after threads met
    refusal: str = ""
    retries: int = 0
    blank_layers: list[Any] = field(default_factory=list)  # for a prompt's empty cache


class Memory:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # so that threads do not record the same step
        self._outcomes: dict[Any, Outcome] = {}  # the last used comes last
        self.snapshot: Snapshot | None = None  # of the model, when the last outcome was kept
        self._watchers: list[Any] = []

    def refresh(self, model: Any) -> bool:
        """Forgets everything if the model has changed. True if it is known, and has not."""
        with self.lock:
            if self.snapshot and not self.snapshot.matches(model):
                self._clear()
            return self.snapshot is not None

    def _clear(self) -> None:
        self._outcomes, self.snapshot, self._watchers = {}, None, []

    def recall(self, key: Any) -> Outcome | None:
        """For the model as it was at the last `refresh`."""
        outcome = self._outcomes.pop(key, None)
        if outcome and outcome.replay and outcome.replay.is_stale():
            self._clear()
            return None
        if outcome:
            self._outcomes[key] = outcome
        return outcome

    def keep(self, model: Any, key: Any, outcome: Outcome) -> Outcome:
        self.refresh(model)  # the plain step, which checks a recording, may have changed it
        self._outcomes[key] = outcome
        if len(self._outcomes) > _MOST_KEPT:
            del self._outcomes[next(iter(self._outcomes))]
        recordings = [each.replay.recording for each in self._outcomes.values() if each.replay]

        def is_read(tensor: Tensor) -> bool:
            return any(recording.reads(tensor) for recording in recordings)

        self.snapshot = Snapshot(model, is_read, _IGNORED)
        # A recording holds on to the weights. Moving the model or replacing a layer ends these.
        packings = (weight.packing for weight in model.parameters() if type(weight) is PackedTensor)
        reference = weakref.ref(model)
        self._watchers = [
            weakref.ref(held, lambda _: _forget(reference()))
            for held in (*packings, *filter(is_read, model.buffers()))
        ]
        return outcome


_memories: weakref.WeakKeyDictionary[Any, Memory] = weakref.WeakKeyDictionary()


def _forget(model: Any) -> None:
    if model is not None:
        _memories.pop(model, None)


def memory_of(model: Any) -> Memory:
    return _memories.setdefault(model, Memory())
