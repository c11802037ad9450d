"""A GGUF file's settings. Each getter checks its value, and notes that the key has been used."""

from __future__ import annotations

import math
import re
from typing import Any

from .._contents import CheckpointError, Contents
from .._limits import MOST_LAYERS

MOST_HEADS = 2**10
_LARGEST = 2**31
_REQUIRED: Any = object()

# Keys that cannot change a result unnoticed: the tensors' shapes confirm these sizes,
_CONFIRMED = (
    *("vocab_size", "feed_forward_length", "context_length", "shortconv.l_cache"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length", "attention.head_count_kv"),
    *("attention.key_length", "attention.value_length", "attention.value_length_swa"),
)
# a model has only one of the two kinds of norm, and the others concern its use or its images.
_HARMLESS = (
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon", "pooling_type"),
    *("tensor_data_layout", "rope.scaling.finetuned", "deepstack_mapping"),
)


def without_layer(name: str) -> str:
    """From "blk.7.attn_q.weight", "blk.attn_q.weight"."""
    return re.sub(r"(?<=blk\.)\d+\.", "", name, count=1)


class Metadata:
    """Keys go without their prefix, such as "llama."."""

    def __init__(self, contents: Contents, prefix: str) -> None:
        self.contents, self._prefix = contents, prefix
        self._used: set[str] = set()
        self.taken: set[str] = set()  # the tensors that are settings
        self._kinds = {*map(without_layer, contents.entries)}

    def refusal(self, key: str, cause: str) -> CheckpointError:
        value = self.contents.metadata.get(self._prefix + key)
        stated = "it is missing" if value is None else f"it is {str(value)[:80]}, but {cause}"
        return self.contents.error(self._prefix + key, stated)

    def _checked(self, key: str, default: Any, is_valid: Any, wanted: str) -> Any:
        self._used.add(key)
        value = self.contents.metadata.get(self._prefix + key)
        if value is None and default is not _REQUIRED:
            return default
        if value is None or not is_valid(value):
            raise self.refusal(key, f"must be {wanted}")
        return value

    def states(self, key: str) -> bool:
        return self._prefix + key in self.contents.metadata

    def size(self, key: str, default: Any = _REQUIRED, least: int = 1, most: int = _LARGEST) -> Any:
        """Also from a list that has the same for every layer."""

        def is_size(value: Any) -> bool:
            first, *others = value if isinstance(value, list) and value else [value]
            return type(first) is int and least <= first <= most and {first} >= {*others}

        value = self._checked(key, default, is_size, f"one integer from {least} to {most}")
        return value[0] if isinstance(value, list) else value

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        def is_number(value: Any) -> bool:
            return type(value) in (int, float) and 0 <= value < math.inf

        value = self._checked(key, default, is_number, "a finite number, from 0 on")
        return None if value is None else float(value)

    def flag(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._checked(key, default, lambda value: value in (True, False), "true or false")

    def text(self, key: str, default: Any = _REQUIRED) -> Any:
        return self._checked(key, default, lambda value: isinstance(value, str), "text")

    def items(self, key: str, kinds: tuple[type, ...], default: Any = _REQUIRED) -> Any:
        def is_list(value: Any) -> bool:
            return isinstance(value, list) and all(type(first) in kinds for first in value[:1])

        return self._checked(key, default, is_list, f"a list of {kinds[0].__name__}")

    def is_list(self, key: str) -> bool:
        return isinstance(self.contents.metadata.get(self._prefix + key), list)

    def per_layer(self, key: str, default: Any = _REQUIRED) -> list[int]:
        """From a list, or from one number for all."""
        if not self.is_list(key):
            return [self.size(key, default, least=0)] * self.layers
        values = self.items(key, (int, bool))
        if len(values) < self.layers or not 0 <= min(values) <= max(values) <= _LARGEST:
            raise self.refusal(key, f"must have a size for each of {self.layers} layers")
        return [*map(int, values[: self.layers])]

    def expect(self, key: str, expected: Any) -> None:
        """For a setting that transformers' model does not have."""
        self._checked(key, None, lambda value: value == expected, f"{expected} for transformers")

    @property
    def layers(self) -> int:
        """Without the last ones, which only draft tokens."""
        blocks = self.size("block_count", most=MOST_LAYERS)
        return blocks - self.size("nextn_predict_layers", 0, least=0, most=blocks - 1)

    def has(self, tensor: str) -> bool:
        """In any layer, if the name has no number."""
        return tensor in self._kinds or tensor in self.contents.entries

    def shape_of(self, tensor: str, rank: int = 2) -> list[int]:
        if tensor not in self.contents.entries:
            raise self.contents.error(tensor, "the model needs it, but the file lacks it")
        if len(shape := [*self.contents.entries[tensor].shape]) != rank or 0 in shape:
            raise self.contents.error(tensor, f"its shape is {shape}, but needs {rank} sizes")
        return shape

    def take_factors(self, tensor: str, count: int) -> list[float]:
        """A tensor that is a setting."""
        shape = self.shape_of(tensor, 1)
        factors = self.contents.entries[tensor].tolist()  # type: ignore[operator]
        self.taken.add(tensor)
        if shape != [count] or not all(0 < factor < math.inf for factor in factors):
            raise self.contents.error(tensor, f"it must have {count} positive numbers")
        return [*map(float, factors)]

    def refuse_unused(self) -> None:
        """llama.cpp passes over keys with other prefixes too, but for those of rotated weights."""
        has_experts = self.has("blk.ffn_gate_inp.weight")
        for name in self.contents.metadata:
            key = name.removeprefix(self._prefix)
            is_used = key in self._used or key in _CONFIRMED or key in _HARMLESS
            is_idle = key.startswith("expert_") and not has_experts
            if name.startswith((self._prefix, "prism.")) and not (is_used or is_idle):
                raise self.contents.error(name, "fusedops cannot apply this setting")
