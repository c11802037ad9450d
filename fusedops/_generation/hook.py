"""Puts a replayed step into transformers' loop. Importing this module does it.

The loop stays the host's, with its streamers, processors and criteria. It is only handed a proxy in
place of the model. The model itself is not touched, so it pickles and copies as before.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections.abc import Iterable
from typing import Any

from transformers import GenerationMixin, PrefixConstrainedLogitsProcessor
from transformers.generation.utils import DeferredStopCheck

from fusedops._runtime.hooks import wrapping
from fusedops._runtime.paths import note_step
from fusedops.nn._pretrained import has_packed_part

from .obstacles import obstacle_to
from .sampling import without_sorting
from .stepping import Stepper

_REPLAYS_PROMPTS = ("cuda",)  # on a CPU, the padding would cost more than Python does
_may_run_ahead = contextvars.ContextVar("may_run_ahead", default=False)


class _Proxy:
    """The model, as the loop sees it. With drafts, the prompt goes to the model itself."""

    def __init__(self, model: Any, stepper: Stepper, is_called_for_prompt: bool = False) -> None:
        self._model, self._stepper, self._awaits_prompt = model, stepper, is_called_for_prompt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        if self._awaits_prompt:
            self._awaits_prompt = False
            return self._model(**inputs)
        return self._stepper.step(inputs)

    def _prefill(self, input_ids: Any, settings: Any, *args: Any, **options: Any) -> Any:
        model, prefill = self._model, type(self._model)._prefill
        is_whole = prefill is GenerationMixin._prefill and settings.prefill_chunk_size is None
        if is_whole and model.device.type in _REPLAYS_PROMPTS:
            model = _PromptProxy(model, self._stepper)
        return prefill(model, input_ids, settings, *args, **options)

    def _valid_auto_compile_criteria(self, *args: Any) -> bool:
        """For a compiled step, the loop learns of a stop one step late, and so never waits."""
        return _may_run_ahead.get()

    def get_compiled_call(self, *args: Any) -> Any:
        return self


class _PromptProxy(_Proxy):
    def __call__(self, **inputs: Any) -> Any:
        return self._stepper.prompt(inputs)


def _call_user_code(callbacks: Iterable[Any]) -> bool:
    """A user's processor or criterion may change the model, or not expect a step after the last."""
    return any(
        not type(callback).__module__.startswith("transformers.")
        or isinstance(callback, PrefixConstrainedLogitsProcessor)
        for callback in callbacks
    )


def _replaying(checks_drafts: bool, loop: Any, model: Any, /, *args: Any, **options: Any) -> Any:
    if not has_packed_part(model):
        return loop(model, *args, **options)
    if reason := obstacle_to(model, options):
        note_step(reason)
        return loop(model, *args, **options)
    has_user_code = _call_user_code([*options["logits_processor"], *options["stopping_criteria"]])
    may_run_ahead = not (checks_drafts or has_user_code)
    if not checks_drafts:  # a drafter looks for the host's processors, and for the tokenizer
        options["logits_processor"] = without_sorting(options["logits_processor"])
        options.pop("tokenizer", None)  # this loop would only pass it on to the model
    returns_cache = options["generation_config"].return_dict_in_generate
    with Stepper(model, returns_cache, checks_drafts, may_change=has_user_code) as stepper:
        stepper.callback(_may_run_ahead.reset, _may_run_ahead.set(may_run_ahead))
        return loop(_Proxy(model, stepper, checks_drafts), *args, **options)


def _beam_search(loop: Any, *args: Any, **options: Any) -> Any:
    note_step("beams reorder the cache")
    return loop(*args, **options)


def _also_on_cuda(
    is_supported: Any, device: Any, cache: Any, cache_is_returned: bool, is_assistant: bool
) -> bool:
    """transformers 5.17 runs ahead only on Apple's GPUs, although its code serves NVIDIA's too."""
    is_ours = _may_run_ahead.get() and device.type == "cuda"
    is_simple = not (cache_is_returned or is_assistant)
    return (is_ours and is_simple) or is_supported(device, cache, cache_is_returned, is_assistant)


if "is_compiled" not in inspect.signature(DeferredStopCheck.is_supported).parameters:
    wrapping(DeferredStopCheck, "is_supported", _also_on_cuda).install()
wrapping(GenerationMixin, "_sample", functools.partial(_replaying, False)).install()
wrapping(GenerationMixin, "_assisted_decoding", functools.partial(_replaying, True)).install()
wrapping(GenerationMixin, "_beam_search", _beam_search).install()
