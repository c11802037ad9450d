"""The steps of one call of `generate`: replayed if they can be, and else the model's own."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch
from transformers.utils import ModelOutput

from fusedops._replay.calls import NotReplayable
from fusedops._replay.replay import autocast_dtype, modes
from fusedops._runtime.paths import note_step

from .cache import HeldCache, layout_of, length_of, state_tensors
from .memory import Memory, Outcome, memory_of
from .recording import check_against_plain, record_step
from .step import Arguments, ReadyStep, StepTensors, copy_all

_RETRIES = 2  # later calls that try again, after a failure that may have been chance


def _reason_for(error: Exception) -> str:
    if isinstance(error, NotReplayable):
        return str(error)
    line = str(error).partition("\n")[0]
    return f"recording it raised {type(error).__name__}: {line}"


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A recording's many short-lived objects would set off a full collection, which is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Stepper(contextlib.ExitStack):
    """On leaving, the cache is the host's again, and the recorded step is free for another call."""

    def __init__(self, model: Any, returns_cache: bool) -> None:
        super().__init__()
        self._model, self._returns_cache = model, returns_cache
        self._ready: ReadyStep | None = None
        self._refusal: str | None = None

    def step(self, given: dict[str, Any]) -> Any:
        if not self._refusal:
            try:
                arguments = Arguments.of(given)
                if not self._ready:
                    self._start(arguments)
                elif arguments.cache is not self._held.cache or arguments.layout != self._layout:
                    raise NotReplayable("its arguments change from step to step")
            except Exception as error:  # if the fault is the model's, the plain step raises it anew
                self._refusal = _reason_for(error)
                self.close()
        note_step(self._refusal)
        if self._refusal:
            return self._model(**given)
        assert self._ready
        self._held.make_room()
        copy_all(self._ready.tensors.arguments, [*arguments.tensors.values()])
        logits = self._ready.run()
        self._held.advance()
        return ModelOutput(logits=logits, **{arguments.cache_name: arguments.cache})

    def _start(self, arguments: Arguments) -> None:
        model, self._layout, length = self._model, arguments.layout, length_of(arguments.cache)
        if length and arguments.mask is not None and arguments.mask.shape[1] != length + 1:
            raise NotReplayable("its attention mask is not as long as its cache")
        key = self._layout, layout_of(arguments.cache), modes(model.device)
        memory = memory_of(model)
        with memory.lock:
            outcome = memory.recall(model, key)
            if outcome is None or outcome.retries:
                with _collector_paused():
                    outcome = self._record(arguments, memory, key, outcome)
            elif not outcome.replay:
                raise NotReplayable(outcome.refusal)
            elif outcome.idle:
                self._ready = outcome.idle.pop()
                self._load(arguments, self._ready.tensors)
            else:
                tensors = self._load(arguments, StepTensors.like(arguments, model.device))
                self._ready = ReadyStep(tensors, outcome.replay.bound_to(tensors.flat))
        self.callback(self._finish, outcome)

    def _record(
        self, arguments: Arguments, memory: Memory, key: Any, last: Outcome | None
    ) -> Outcome:
        model = self._model
        try:
            tensors = self._load(arguments, StepTensors.like(arguments, model.device))
            replay = record_step(model, arguments, self._held, tensors)
            self._ready = ReadyStep(tensors, replay.bound_to(tensors.flat))
            check_against_plain(model, arguments, self._held, replay, self._ready)
        except Exception as error:
            if "out of memory" not in str(error):  # that may pass
                is_certain = type(error) is NotReplayable
                retries = 0 if is_certain else last.retries - 1 if last else _RETRIES
                memory.keep(model, key, None, refusal=_reason_for(error), retries=retries)
            raise
        return memory.keep(model, key, replay)

    def _load(self, arguments: Arguments, tensors: StepTensors) -> StepTensors:
        """Takes the cache, and gives the tensors this call's values."""
        self._held = HeldCache(arguments.cache, arguments.mask, tensors.places)
        is_kept = self._returns_cache or getattr(arguments.cache, "_is_user_defined", False)
        self.callback(self._held.give_back, is_kept)
        self._held.take(autocast_dtype(tensors.length.device))
        tensors.length.fill_(self._held.length or 0)
        copy_all(tensors.arguments, [*arguments.tensors.values()])
        copy_all(tensors.state, state_tensors(arguments.cache))
        return tensors

    def _finish(self, outcome: Outcome) -> None:
        assert self._ready
        with torch.inference_mode():  # in which any tensor may be written
            copy_all(state_tensors(self._held.cache), self._ready.tensors.state)
        if self._ready.tensors.length.is_cuda:  # the next call may be on another stream
            torch.cuda.current_stream(self._ready.tensors.length.device).synchronize()
        outcome.idle.append(self._ready)
