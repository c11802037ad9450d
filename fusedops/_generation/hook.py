"""Puts a replayed step into transformers' loop. Importing this module does it.

The loop stays the host's, with its streamers, processors and criteria. It is only handed a proxy in
place of the model. The model itself is not touched, so it pickles and copies as before.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from transformers import GenerationMixin, PrefixConstrainedLogitsProcessor

from fusedops._runtime.paths import note_step
from fusedops.nn._pretrained import has_packed_part

from .obstacles import obstacle_to
from .stepping import Stepper


class _Proxy:
    """The model, as the loop sees it. The prompt's pass goes to the model itself."""

    def __init__(self, model: Any, stepper: Stepper, may_run_ahead: bool) -> None:
        self._model, self._stepper, self._may_run_ahead = model, stepper, may_run_ahead

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        return self._stepper.step(inputs)

    def _valid_auto_compile_criteria(self, *args: Any) -> bool:
        """For a compiled step, the loop learns of a stop one step late, and so never waits."""
        return self._may_run_ahead

    def get_compiled_call(self, *args: Any) -> Any:
        return self


def _call_no_user_code(callbacks: Iterable[Any]) -> bool:
    """A user's processor or criterion may not expect a step after the last."""
    return all(
        type(callback).__module__.startswith("transformers.")
        and not isinstance(callback, PrefixConstrainedLogitsProcessor)
        for callback in callbacks
    )


def _replaying(loop: Any) -> Any:
    @functools.wraps(loop)
    def sample(model: Any, *args: Any, **options: Any) -> Any:
        if not has_packed_part(model):
            return loop(model, *args, **options)
        if reason := obstacle_to(model, options):
            note_step(reason)
            return loop(model, *args, **options)
        callbacks = [*options["logits_processor"], *options["stopping_criteria"]]
        with Stepper(model) as stepper:
            return loop(_Proxy(model, stepper, _call_no_user_code(callbacks)), *args, **options)

    return sample


def _explained(loop: Any, reason: str) -> Any:
    @functools.wraps(loop)
    def search(model: Any, *args: Any, **options: Any) -> Any:
        note_step(reason)
        return loop(model, *args, **options)

    return search


GenerationMixin._sample = _replaying(GenerationMixin._sample)
GenerationMixin._beam_search = _explained(GenerationMixin._beam_search, "beams reorder the cache")
GenerationMixin._assisted_decoding = _explained(
    GenerationMixin._assisted_decoding, "drafts are checked several tokens at a time"
)
