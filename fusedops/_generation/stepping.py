"""The steps of one call of `generate`: replayed if they can be, and else the model's own."""

from __future__ import annotations

import contextlib
import copy
import gc
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Cache
from transformers.utils import ModelOutput

from fusedops._replay.calls import NotReplayable
from fusedops._replay.recorder import restoring
from fusedops._replay.replay import autocast_dtype, modes
from fusedops._replay.snapshot import Snapshot
from fusedops._runtime.paths import note_prompt, note_step

from .cache import (
    PLAIN_LAYERS,
    HeldCache,
    copy_with_state,
    count_attending,
    emptied,
    layout_of,
    length_of,
    state_tensors,
)
from .memory import Memory, Outcome, memory_of
from .obstacles import model_obstacle
from .recording import check_against_plain, record_step
from .shadow import copy_of
from .step import MOST_TOKENS, Arguments, ReadyStep, StepTensors, copy_all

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


def _check_first(arguments: Arguments) -> None:
    length, mask = length_of(arguments.cache), arguments.mask
    if length and mask is not None and mask.shape[1] != length + arguments.tokens:
        raise NotReplayable("its attention mask is not as long as its cache")
    if arguments.checks_drafts and (not length or state_tensors(arguments.cache)):
        raise NotReplayable("a draft would have to be taken back out of a recurrent state")


def _blank_layers(model: Any, arguments: Arguments) -> list[Any]:
    """Only a forward shows what heads an empty cache will get."""
    cache = copy_with_state(arguments.cache, torch.clone)
    with restoring([*model.buffers()]):
        copy_of(model)(**arguments._replace(cache=cache).by_name)
    return [*map(emptied, cache.layers)]


class Stepper(contextlib.ExitStack):
    """On leaving, the cache is the host's again, and its recorded steps are free for others."""

    _held: HeldCache  # from the first step on

    def __init__(
        self, model: Any, returns_cache: bool, checks_drafts: bool, may_change: bool
    ) -> None:
        """If the model `may_change` between steps, it is compared before each, which takes time."""
        super().__init__()
        self._may_change = may_change
        self._snapshot: Snapshot | None = None  # of the model that the steps were recorded from
        self._model, self._returns_cache, self._checks_drafts = model, returns_cache, checks_drafts
        self._steps: dict[Any, ReadyStep] = {}  # by the layout of their arguments
        self._refusal: str | None = None
        self._is_holding = False
        self._has_replayed_prompt = False

    def prompt(self, given: dict[str, Any]) -> Any:
        """If the prompt cannot be replayed, it runs plainly, and the steps may still be."""
        caches = [(value, [*value.layers]) for value in given.values() if isinstance(value, Cache)]
        try:
            exact = Arguments.of(given, checks_drafts=False)
            if any(type(layer) not in PLAIN_LAYERS for layer in exact.cache.layers):
                raise NotReplayable("padding would enter a recurrent state")
            ready = self._start(exact.as_prompt(), exact)
        except Exception:  # if the fault is the model's, the plain pass raises it anew
            self.close()
            for cache, layers in caches:
                cache.layers[:] = layers
            return self._model(**given)
        note_prompt()
        self._has_replayed_prompt = True
        return self._run(ready, exact)

    def step(self, given: dict[str, Any]) -> Any:
        if not self._refusal:
            try:
                exact = Arguments.of(given, self._checks_drafts)
                ready = self._ready_for(arguments := exact.padded(), exact)
            except Exception as error:  # if the fault is the model's, the plain step raises it anew
                self._refusal = _reason_for(error)
                self.close()
        note_step(self._refusal)
        if self._refusal:
            return self._model(**given)
        self._held.make_room(arguments.tokens)
        copy_all(ready.tensors.arguments, [*arguments.tensors.values()])
        if self._checks_drafts:  # the loop may have taken tokens back since the last step
            ready.tensors.length.fill_(self._held.length or 0)
        return self._run(ready, exact)

    def _run(self, ready: ReadyStep, exact: Arguments) -> ModelOutput:
        logits = ready.run()
        self._held.advance(exact.tokens)
        if self._checks_drafts:  # that loop keeps the logits, which the next run overwrites
            logits = logits[:, : exact.tokens].clone()
        return ModelOutput(logits=logits, **{exact.cache_name: exact.cache})

    def _ready_for(self, arguments: Arguments, exact: Arguments) -> ReadyStep:
        layout, most = arguments.layout, MOST_TOKENS if self._checks_drafts else 1
        is_expected = layout in self._steps or self._checks_drafts or not self._steps
        if self._is_holding and not (is_expected and arguments.cache is self._held.cache):
            raise NotReplayable("its arguments change from step to step")
        if arguments.tokens > most:
            raise NotReplayable(f"a step has more tokens than {most}")
        if self._may_change and self._snapshot and not self._snapshot.matches(self._model):
            raise NotReplayable("the model was changed during the call")
        if layout not in self._steps:
            if not self._has_replayed_prompt:  # the model's Python has run, and may have changed it
                memory_of(self._model).refresh(self._model)
            self._steps[layout] = self._start(arguments, exact)
        return self._steps[layout]

    def _start(self, arguments: Arguments, exact: Arguments) -> ReadyStep:
        model, memory = self._model, memory_of(self._model)
        of_cache = layout_of(arguments.cache)
        if not self._is_holding:
            _check_first(exact)
        key = arguments.layout, of_cache, modes(model.device)
        with memory.lock:
            outcome = memory.recall(key)
            if outcome is None or outcome.retries:
                with _collector_paused():
                    outcome, ready = self._record(arguments, exact, memory, key, outcome)
            elif not outcome.replay:
                raise NotReplayable(outcome.refusal)
            else:
                self._hold(arguments, exact, outcome.blank_layers)
                if outcome.idle:
                    ready = outcome.idle.pop()
                    self._load(arguments, ready.tensors)
                else:
                    tensors = self._load(arguments, StepTensors.like(arguments, model.device))
                    ready = ReadyStep(tensors, outcome.replay.bound_to(tensors.flat))
            self._snapshot = memory.snapshot
        self.callback(self._finish, outcome, ready)
        return ready

    def _record(
        self, arguments: Arguments, exact: Arguments, memory: Memory, key: Any, last: Outcome | None
    ) -> tuple[Outcome, ReadyStep]:
        model = self._model
        if reason := model_obstacle(model):  # later calls take a recorded model to have none
            raise NotReplayable(reason)
        try:
            is_empty = arguments.tokens > 1 and not count_attending(arguments.cache)
            blank_layers = _blank_layers(model, exact) if is_empty else []
            self._hold(arguments, exact, blank_layers)
            tensors = self._load(arguments, StepTensors.like(arguments, model.device))
            replay = record_step(model, arguments, self._held, tensors)
            ready = ReadyStep(tensors, replay.bound_to(tensors.flat))
            check_against_plain(model, arguments, self._held, replay, ready)
        except Exception as error:
            if "out of memory" not in str(error):  # a later call may have the memory
                is_certain = type(error) is NotReplayable
                retries = 0 if is_certain else last.retries - 1 if last else _RETRIES
                memory.keep(model, key, Outcome(refusal=_reason_for(error), retries=retries))
            raise
        return memory.keep(model, key, Outcome(replay, blank_layers=blank_layers)), ready

    def _hold(self, arguments: Arguments, exact: Arguments, blank_layers: list[Any]) -> None:
        """Takes the cache, if this is the first step."""
        if self._is_holding:
            return
        cache, device = arguments.cache, self._model.device
        if blank_layers:
            cache.layers[:] = map(copy.copy, blank_layers)
        self._held, self._is_holding = HeldCache(cache, exact.mask, device), True
        self.callback(setattr, self, "_is_holding", False)
        is_kept = self._returns_cache or getattr(cache, "_is_user_defined", False)
        self.callback(self._held.give_back, is_kept)
        is_wide = self._checks_drafts or arguments.tokens > 1
        self._held.take(autocast_dtype(device), MOST_TOKENS if is_wide else 1)

    def _load(self, arguments: Arguments, tensors: StepTensors) -> StepTensors:
        """Gives the tensors this call's values."""
        self._held.make_room(arguments.tokens)
        self._held.show_in(tensors.places)
        tensors.length.fill_(self._held.length or 0)
        copy_all(tensors.arguments, [*arguments.tensors.values()])
        copy_all(tensors.state, state_tensors(arguments.cache))
        return tensors

    def _finish(self, outcome: Outcome, ready: ReadyStep) -> None:
        with torch.inference_mode():  # in which any tensor may be written
            copy_all(state_tensors(self._held.cache), ready.tensors.state)
        if ready.tensors.length.is_cuda:  # the next call may be on another stream
            torch.cuda.current_stream(ready.tensors.length.device).synchronize()
        outcome.idle.append(ready)
