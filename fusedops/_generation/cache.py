"""While a call is replayed, its keys and values lie in buffers with room to grow.

They are taken from the host's cache at the first replayed step, and given back after the last.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fusedops._ops.attention import place_of
from fusedops._replay.calls import NotReplayable
from fusedops._replay.snapshot import PLAIN

# The room ahead is about this much for all layers together, within these numbers of tokens.
_SPARE_BYTES, _FEWEST_SPARE, _MOST_SPARE = 2**27, 16, 512
PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
_PLAIN_UPDATES = [kind.update for kind in PLAIN_LAYERS]
# Attributes that differ between calls, and that a recording is not shown as they are.
_NOT_STATE = ("layers", "keys", "values", "cumulative_length", "_is_user_defined")
_OF_ROLLBACK = ("record_past", "_sliding_window_tensor")


def holds_keys(layer: Any) -> bool:
    return isinstance(layer, DynamicLayer) and layer.is_initialized and layer.keys.dim() > 1


def count_attending(cache: Any) -> int:
    return sum(isinstance(layer, RingLayer) or holds_keys(layer) for layer in cache.layers)


def window_of(layer: Any) -> int | None:
    return layer.sliding_window if isinstance(layer, DynamicSlidingWindowLayer) else None


def _map_state(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, PLAIN):
        return value
    if type(value) is dict:
        return {key: _map_state(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_map_state(function, item) for item in value])
    raise NotReplayable(f"its cache holds a {type(value).__name__}")


def _parts_of(cache: Any) -> list[Any]:
    return [
        cache,
        *(layer.layer if isinstance(layer, RingLayer) else layer for layer in cache.layers),
    ]


def _state_of(part: Any) -> dict[str, Any]:
    """Its attributes beside keys and values, such as a recurrent layer's."""
    skipped = _NOT_STATE + _OF_ROLLBACK * (type(part) is DynamicSlidingWindowLayer)
    return {name: value for name, value in vars(part).items() if name not in skipped}


def state_tensors(cache: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    _map_state(tensors.append, [*map(_state_of, _parts_of(cache))])
    return tensors


def copy_with_state(cache: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    """With the host's layers. `replace` meets the tensors in the order of `state_tensors`."""
    parts = [*map(copy.copy, _parts_of(cache))]
    for part in parts:
        vars(part).update(_map_state(replace, _state_of(part)))
    parts[0].layers = parts[1:]
    return parts[0]


def _heads_of(layer: Any) -> list[Any]:
    if isinstance(layer, RingLayer):
        return layer.heads
    pair = (layer.keys, layer.values) if holds_keys(layer) else ()
    return [(states.shape[:2], states.shape[3:], states.dtype, states.device) for states in pair]


def layout_of(cache: Any) -> str:
    """All that a recording may depend on: everything but the length and the tensors' values."""
    heads, (_, *layers) = [*map(_heads_of, cache.layers)], _parts_of(cache)
    for layer, attends in zip(layers, heads, strict=True):
        is_hosts = type(layer).__module__ == cache_utils.__name__
        if not is_hosts or (attends and type(layer).update not in _PLAIN_UPDATES):
            raise NotReplayable(f"its cache has a {type(layer).__name__}")
    states = [*map(_state_of, (cache, *layers))]
    state = _map_state(lambda tensor: (tensor.shape, tensor.dtype, tensor.device), states)
    return repr(([*map(type, layers)], heads, state))


def _tokens_in(layer: Any) -> int:
    return int(layer.get_seq_length())  # transformers 5.17 crops a draft by a tensor


def _is_whole(layer: Any) -> bool:
    length, window = _tokens_in(layer), window_of(layer)
    kept = min(length, window - 1) if window else length
    return all(
        states.dim() == 4 and states.shape[2] == kept for states in (layer.keys, layer.values)
    )


def length_of(cache: Any) -> int | None:
    """None if no layer attends."""
    layers = [*filter(holds_keys, cache.layers)]
    lengths = {_tokens_in(layer) for layer in layers}
    if len(lengths) > 1 or not all(map(_is_whole, layers)):
        raise NotReplayable("tokens were taken out of its cache, or it is not laid out by heads")
    return lengths.pop() if lengths else None


def emptied(layer: Any) -> Any:
    """A copy without tokens, which still knows the shape of its heads."""
    blank = copy.copy(layer)
    if holds_keys(layer):
        blank.keys, blank.values = (
            states[:, :, :0].clone() for states in (layer.keys, layer.values)
        )
    if window_of(layer):
        blank.cumulative_length = 0
    return blank


def _unrolled(ring: Tensor, first: int, end: int) -> Tensor:
    """These positions, in order. A view, unless the ring has wrapped."""
    room = ring.shape[2]
    if end > room:
        return ring.roll(-first, 2).narrow(2, 0, end - first)
    return ring.narrow(2, first, end - first)


def _as_ring(states: Tensor, end: int, room: int, dtype: torch.dtype) -> Tensor:
    """`states` are the last positions before `end`, and fit. Position p goes to entry p % room."""
    batch, heads, count, width = states.shape
    ring = states.new_empty(batch, heads, room, width, dtype=dtype)
    if count:
        ring.narrow(2, 0, count).copy_(states)
    return ring.roll(end - count, 2) if end > count else ring


class RingLayer(cache_utils.CacheLayerMixin):
    """Takes the place of a layer in the host's cache, for what the loop asks between steps."""

    is_croppable = is_initialized = True

    def __init__(self, layer: Any, room: int, dtype: torch.dtype | None, most_new: int) -> None:
        """`most_new` tokens of one step must not overwrite the window of its first."""
        self.layer, self.length, self.window = layer, _tokens_in(layer), window_of(layer)
        self.is_sliding = self.window is not None
        self.record_past = getattr(layer, "record_past", False)  # the loop sets and clears it
        self.heads, self._dtypes = _heads_of(layer), (layer.keys.dtype, layer.values.dtype)
        self._most_room = self.window and self.window + most_new - 1
        room = min(room, self._most_room or room)
        self.rings = [
            _as_ring(states, self.length, room, dtype or states.dtype)
            for states in (layer.keys, layer.values)
        ]
        layer.keys = layer.values = None

    def grow(self, room: int) -> None:
        """Up to what its window needs. A smaller ring has not wrapped yet."""
        room = min(room, self._most_room or room)
        if room > self.rings[0].shape[2]:
            self.rings = [
                _as_ring(ring[:, :, : self.length], self.length, room, ring.dtype)
                for ring in self.rings
            ]

    def _states(self, which: int) -> Tensor:
        first = max(self.length - self.window + 1, 0) if self.window else 0
        return _unrolled(self.rings[which], first, self.length).to(self._dtypes[which])

    keys = property(lambda self: self._states(0))
    values = property(lambda self: self._states(1))

    def fill(self, layer: Any) -> None:
        """Gives one of the host's layers these tokens."""
        layer.keys, layer.values = self.keys, self.values
        if self.window:
            layer.cumulative_length, layer.record_past = self.length, self.record_past

    def crop(self, tokens: int) -> None:
        """The loop takes back a step that it ran ahead, or a draft's end, as `crop(-count)`."""
        self.length += int(tokens)

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.window or -1

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("this cache is in use by a replayed generate; pass disable_compile=True")

    update = lazy_initialization = get_mask_sizes = _refuse


class HeldCache:
    """The host's cache, from `take` to `give_back`."""

    def __init__(self, cache: Any, mask: Tensor | None, device: torch.device) -> None:
        self.cache, self._room = cache, 0
        self._mask = None if mask is None else mask.to(device, torch.bool).contiguous()
        self._layers: dict[int, RingLayer] = {}
        self._places: list[Tensor] = []

    def take(self, dtype: torch.dtype | None, most_new: int) -> None:
        """`dtype` is that of attention, if autocast makes it differ from the cache's."""
        attending = {at: layer for at, layer in enumerate(self.cache.layers) if holds_keys(layer)}
        per_token = sum(
            states.shape[:2].numel() * states.shape[3] * states.itemsize
            for layer in attending.values()
            for states in (layer.keys, layer.values)
        )
        self._spare = min(max(_SPARE_BYTES // max(per_token, 1), _FEWEST_SPARE), _MOST_SPARE)
        self._room = (length_of(self.cache) or 0) + self._spare
        for at, layer in attending.items():
            self._layers[at] = self.cache.layers[at] = RingLayer(layer, self._room, dtype, most_new)

    @property
    def length(self) -> int | None:
        return next((layer.length for layer in self._layers.values()), None)

    def show_in(self, places: Tensor) -> None:
        """From now on `places` tells a step where the cache lies."""
        self._places.append(places)
        self._publish()

    def _publish(self) -> None:
        words = [
            place_of(layer.rings[0], layer.rings[1], self._mask) for layer in self._layers.values()
        ]
        for places in self._places if words else ():
            places.copy_(torch.tensor(words, device="cpu"))

    def make_room(self, tokens: int) -> None:
        if (needed := (self.length or 0) + tokens) > self._room:
            self._room = max(self._room + self._spare, needed)
            for layer in self._layers.values():
                layer.grow(self._room)
            self._publish()

    def advance(self, tokens: int) -> None:
        for layer in self._layers.values():
            layer.length += tokens

    def copy(self) -> Any:
        """As the host's cache would be now."""
        cache = copy_with_state(self.cache, torch.clone)
        for at, layer in self._layers.items():
            layer.fill(cache.layers[at])
        return cache

    def give_back(self, is_kept: bool) -> None:
        """A cache that the user keeps, and may save, gets copies without the spare room."""
        while self._layers:
            at, layer = self._layers.popitem()
            hosts = self.cache.layers[at] = layer.layer
            layer.fill(hosts)
            layer.rings = []
            if is_kept:
                hosts.keys, hosts.values = hosts.keys.clone(), hosts.values.clone()
