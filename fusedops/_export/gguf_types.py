"""The type that llama.cpp's quantizer gives each tensor of a model."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fusedops._triton_kernels.facts.formats import BLOCKS
from fusedops.nn._recipe import FALLBACKS

# Each format's `general.file_type`.
FILE_TYPES = {"F16": 1, "BF16": 32, "Q8_0": 7, "Q4_0": 2, "Q4_1": 3, "Q5_0": 8, "Q5_1": 9}
FILE_TYPES |= {"Q4_K": 14, "Q5_K": 16, "Q6_K": 18, "Q4_K_S": 14, "Q4_K_M": 15, "Q5_K_M": 17}
_NEVER = re.compile(
    r"_norm\.weight|ffn_gate_inp\.|position_embd|token_types|ssm_conv1d|shortconv\.conv\.|"
    r"attn_rel_b|per_layer_model_proj"
)
_VALUES = re.compile(r"attn_(v|qkv|qkv_gate|kv_b)\.weight")


def _layer_of(name: str) -> int:
    return int(match[1]) if (match := re.match(r"blk\.(\d+)\.", name)) else -1


def _gets_more_bits(at: int, count: int) -> bool:
    """The first and the last eighth, and every third in between."""
    return not count // 8 <= at < 7 * count // 8 or (at - count // 8) % 3 == 2


class _Mix:
    def __init__(
        self, format: str, names: Sequence[str], metadata: Mapping[str, Any], has_importance: bool
    ) -> None:
        self._format, self.usual, self._has_importance = format, format[:4], has_importance
        architecture = metadata["general.architecture"]

        def setting(key: str) -> Any:
            return metadata.get(f"{architecture}.{key}", 0)

        self._layers, self._experts = setting("block_count"), setting("expert_count")
        has_groups = setting("attention.head_count_kv") not in (0, setting("attention.head_count"))
        is_like_70b = architecture == "qwen2" or (architecture == "llama" and has_groups)
        self._is_70b, self._is_falcon = is_like_70b and self._layers == 80, architecture == "falcon"
        self._heads = (
            ["output.weight"]
            if "output.weight" in names
            else ["token_embd.weight", "per_layer_token_embd.weight"]
        )
        self._values = [*filter(_VALUES.search, names)]
        self._downs = [name for name in names if "ffn_down" in name]

    def _of_values(self, at: int) -> str:
        if self._experts == 8:
            return "Q8_0"
        if self._format.endswith("_M") and _gets_more_bits(at, len(self._values)):
            return "Q6_K"
        is_raised = (self._format == "Q4_K_S" and at < 4) or (self._is_70b and self.usual == "Q4_K")
        return "Q5_K" if is_raised else self.usual

    def _of_down(self, at: int) -> str:
        format, gets_more = self._format, _gets_more_bits(at, self._layers)
        if format == "Q4_K_M" and self._is_falcon:
            return "Q6_K" if at < self._layers // 16 else "Q5_K" if gets_more else "Q4_K"
        if format.endswith("_M") and gets_more:
            return "Q6_K"
        if at < self._layers // 8 and format == "Q4_K_S" and not self._is_falcon:
            return "Q5_K"
        if at < self._layers // 8 and format in ("Q4_0", "Q5_0") and self._has_importance:
            return format[:3] + "1"
        return self.usual

    def type_of(self, name: str, columns: int) -> str:
        if name in self._heads:
            is_odd = self._is_falcon or columns % BLOCKS[self.usual].elements
            return "Q8_0" if is_odd or self.usual == "Q8_0" else "Q6_K"
        if name in self._values:
            return self._of_values(self._values.index(name))
        if name in self._downs:
            return self._of_down(_layer_of(name) if self._experts > 1 else self._downs.index(name))
        if self._experts == 8 and "attn_k.weight" in name:
            return "Q8_0"
        is_mixed = self._format in ("Q4_K_S", "Q4_K_M")
        return (
            "Q5_K"
            if self._experts == 8 and "attn_output.weight" in name and is_mixed
            else self.usual
        )


def types_for(
    format: str,
    shapes: Mapping[str, Sequence[int]],
    metadata: Mapping[str, Any],
    has_importance: bool,
) -> dict[str, str]:
    """By name, for the tensors that are quantized at all."""
    names = [
        name
        for name, shape in shapes.items()
        if name.endswith("weight") and max(shape[:-1], default=1) > 1 and not _NEVER.search(name)
    ]
    if format.endswith("F16"):
        return dict.fromkeys(names, format)
    names.sort(key=lambda name: (_layer_of(name), name))
    mix, types = _Mix(format, names, metadata, has_importance), {}
    for name in names:
        columns = shapes[name][-1]
        kind = mix.type_of(name, columns)
        while columns % BLOCKS[kind].elements:
            kind = FALLBACKS.get(kind, "F16")
        types[name] = kind
    return types
