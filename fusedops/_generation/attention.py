"""What a model's forward meets while it is recorded: a cache, masks and an attention function.

Keys, values and masks grow with every step, so the forward gets placeholders for them. It may only
hand those on to the attention function. Its length is a tensor, so that a branch on it is noticed.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from fusedops._replay.calls import NotReplayable

from .cache import RingLayer, copy_with_state

IMPLEMENTATION = "fusedops_replay"
# Tensors that every attention function of the host ignores in such a step.
_IGNORED = ("position_ids", "cache_position", "token_type_ids", "mm_token_type_ids")
_current: contextvars.ContextVar[Placeholders] = contextvars.ContextVar("placeholders")


@dataclass
class _Layer:
    """A layer of the cache that holds keys and values."""

    keys: Tensor  # the placeholders
    values: Tensor
    place: Tensor
    tokens: int  # that a step adds
    new: tuple[Tensor, Tensor] | None = None  # the step's key and value
    is_attended: bool = False

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        shapes = [
            (*states.shape[:2], self.tokens, states.shape[3]) for states in (self.keys, self.values)
        ]
        if self.new or [k.shape, v.shape] != shapes:
            raise NotReplayable("a step does not add its tokens to each layer of its cache")
        self.new = k, v
        return self.keys, self.values


def _are_alike(first: Any, second: Any) -> bool:
    """Whether two closures have the same code and the same contents."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_are_alike, first, second))
    if not hasattr(second, "__code__"):
        return type(first) is type(second) and first == second
    contents = [
        tuple(cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
        for function in (first, second)
    ]
    return getattr(first, "__code__", None) is second.__code__ and _are_alike(*contents)


def _scoring_of(host: str, options: dict[str, Any], window: int | None) -> tuple[Any, ...]:
    """The last arguments of `attend`, for what the function `host` does with these options."""
    if host not in ("eager", "sdpa", "flex_attention") and "flash" not in host:
        raise NotReplayable(f"it attends with {host}")
    if "flash" in host and options.get("sliding_window") not in (None, window):
        raise NotReplayable("its attention's window is not that of its mask")
    for name, value in options.items():
        is_unknown = isinstance(value, Tensor) and name != "s_aux" and name not in _IGNORED
        if is_unknown or (name == "dropout" and value):
            raise NotReplayable(f"its attention uses {name}")
    if host == "sdpa":  # it has neither sinks nor caps
        return None, options.get("scaling"), window, None
    return options.get("s_aux"), options.get("scaling"), window, options.get("softcap") or None


class Placeholders:
    """For one recorded step. They claim that the cache has `width` tokens, with the new ones."""

    def __init__(self, length: Tensor, batch: int, tokens: int, width: int) -> None:
        self.memory = torch.zeros(8, dtype=torch.bool, device=length.device)  # every placeholder's
        self._length, self._batch, self._tokens, self._width = length, batch, tokens, width
        self.padding = self.of(torch.bool, batch, width)
        self._layers: dict[int, _Layer] = {}  # by the id of its keys
        self._windows: list[tuple[Tensor, int | None]] = []  # of each mask
        self._arrivals: dict[Any, Tensor] = {}

    def of(self, dtype: torch.dtype, *sizes: int) -> Tensor:
        return self.memory.view(dtype)[0].expand(sizes)

    def cache_like(self, cache: Any, places: Tensor, state: Sequence[Tensor]) -> Any:
        """A copy of a held cache, on other tensors for its state."""
        given = iter(state)
        stand_in = copy_with_state(cache, lambda _: next(given))
        pairs = zip(cache.layers, stand_in.layers, strict=True)
        attending = [(ring, layer) for ring, layer in pairs if isinstance(ring, RingLayer)]
        for place, (ring, hosts) in zip(places, attending, strict=True):
            hosts.keys, hosts.values = map(self._states_like, ring.rings)
            layer = _Layer(hosts.keys, hosts.values, place, self._tokens)
            self._layers[id(hosts.keys)] = layer
            hosts.cumulative_length = self._length
            hosts.update = layer.update
            hosts.get_seq_length = functools.partial(self._length_of, layer)
            hosts.get_mask_sizes = lambda *_: (self._width, 0)
        return stand_in

    def _states_like(self, ring: Tensor) -> Tensor:
        return self.of(ring.dtype, *ring.shape[:2], self._width, ring.shape[3])

    def _length_of(self, layer: _Layer) -> Tensor:
        return self._length + self._tokens if layer.new else self._length

    def mask(
        self, kv_length: int, mask_function: Any, attention_mask: Any, **options: Any
    ) -> Tensor:
        window = options.get("local_size")
        usual = masking_utils.causal_mask_function
        usual = masking_utils.sliding_window_causal_mask_function(window) if window else usual
        is_usual = _are_alike(mask_function, usual) and self._is_padding(attention_mask)
        mask = self.of(torch.bool, self._batch, 1, self._tokens, kv_length)
        if is_usual and kv_length == self._width:
            self._windows.append((mask, window))
        return mask

    def _window_of(self, mask: Any) -> int | None:
        for known, window in self._windows:
            if known is mask:
                return window
        raise NotReplayable("its attention's mask is not the causal one, with padding and a window")

    def _is_padding(self, mask: Any) -> bool:
        """Whether it is the placeholder for padding, or a view of that with its shape."""
        is_ours = mask is not None and mask.untyped_storage() is self.memory.untyped_storage()
        return is_ours and mask.shape == self.padding.shape

    def attend(
        self, host: str, q: Tensor, keys: Any, values: Any, mask: Any, **options: Any
    ) -> Tensor:
        """`host` names the attention function that the model would have called."""
        layer = self._layers.get(id(keys))
        if not layer or not layer.new or values is not layer.values:
            raise NotReplayable("it attends to other keys than its cache gave it")
        layer.is_attended, window = True, self._window_of(mask)
        scoring = _scoring_of(host, options, window)
        if q.shape[:3] not in self._arrivals:
            self._arrivals[q.shape[:3]] = torch.zeros(
                q.shape[:3], dtype=torch.int32, device=q.device
            )
        q, k, v = (states.to(keys.dtype) for states in (q, *layer.new))
        shared = layer.place, self._arrivals[q.shape[:3]], self._length
        return torch.ops._fusedops.attend_at(q, k, v, *shared, *scoring)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Around the forward, which must attend to each layer of the cache."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
        if not all(layer.is_attended for layer in self._layers.values()):
            raise NotReplayable("it does not use transformers' attention interface")


def _attention(
    module: Any, query: Tensor, key: Any, value: Any, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    host = module.config._replaced_attn_implementation
    return _current.get().attend(host, query, key, value, attention_mask, **options), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, lambda **options: _current.get().mask(**options))
