"""The architectures that load, a row each, and the model that a file stands for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from .._contents import Contents
from . import configs, names, vocabulary
from . import rearranging as steps
from .metadata import Metadata

LAYER = re.compile(r"((?:enc\.|dec\.)?blk)\.(0|[1-9][0-9]{0,5})\.(.*)")


class Architecture(NamedTuple):
    model_type: str  # unless the config has a closer one
    config: Callable[[Metadata], configs.Config]
    names: names.Names
    steps: tuple[steps.Step, ...] = ()


_USUAL = (steps.split_qkv, steps.join_experts)
_DEEPSEEK = (steps.join_experts, steps.join_latent_halves)
_GEMMA = (*_USUAL, steps.center_norms)
_GEMMA4 = (*_USUAL, steps.complete_gemma4)
_GPT_OSS = (steps.split_qkv, steps.interleave_experts, steps.transpose_experts)
_LLAMA = (*_USUAL, steps.rotate_halves, steps.fill_output_bias)
_LLAMA4 = (*_USUAL, steps.transpose_experts)
_QWEN = (*_USUAL, steps.widen_shared_gate)
_DELTA_NET = (*_QWEN, steps.center_norms, steps.restore_recurrence)
_QWEN3_NEXT = (*_DELTA_NET, steps.join_qkvz)
_QWEN3_5 = (*_DELTA_NET, steps.group_value_heads)

ARCHITECTURES = {
    "bloom": Architecture("bloom", configs.bloom, names.BLOOM, (steps.restore_bloom,)),
    "deepseek2": Architecture("deepseek_v2", configs.deepseek, names.DEEPSEEK, _DEEPSEEK),
    "falcon": Architecture("falcon", configs.falcon, names.FALCON, (steps.restore_falcon,)),
    "gemma": Architecture("gemma", configs.gemma, names.LLAMA, _GEMMA),
    "gemma2": Architecture("gemma2", configs.gemma2, names.GEMMA2, _GEMMA),
    "gemma3": Architecture("gemma3_text", configs.gemma3, names.GEMMA2, _GEMMA),
    "gemma4": Architecture("gemma4_text", configs.gemma4, names.GEMMA4, _GEMMA4),
    "glm4": Architecture("glm4", configs.glm4, names.GLM4, _USUAL),
    "glm4moe": Architecture("glm4_moe", configs.glm4_moe, names.GLM4_MOE, _USUAL),
    "gpt-oss": Architecture("gpt_oss", configs.gpt_oss, names.GPT_OSS, _GPT_OSS),
    "gpt2": Architecture("gpt2", configs.gpt2, names.GPT2, (steps.transpose_layers,)),
    "granite": Architecture("granite", configs.granite, names.LLAMA, _LLAMA),
    "lfm2": Architecture("lfm2", configs.lfm2, names.LFM2, (*_USUAL, steps.restore_recurrence)),
    "llama": Architecture("llama", configs.llama, names.LLAMA, _LLAMA),
    "llama4": Architecture("llama4_text", configs.llama4, names.LLAMA4, _LLAMA4),
    "mamba": Architecture("mamba", configs.mamba, names.MAMBA, (steps.restore_recurrence,)),
    "minimax-m2": Architecture("minimax_m2", configs.minimax_m2, names.MINIMAX_M2, _USUAL),
    "mistral3": Architecture("ministral3", configs.mistral3, names.LLAMA, _LLAMA),
    "nemotron": Architecture("nemotron", configs.nemotron, names.LLAMA, _GEMMA),
    "olmo2": Architecture("olmo2", configs.olmo2, names.OLMO2, _USUAL),
    "phi3": Architecture("phi3", configs.phi3, names.PHI3),
    "qwen2": Architecture("qwen2", configs.qwen, names.LLAMA, _USUAL),
    "qwen2moe": Architecture("qwen2_moe", configs.qwen2_moe, names.QWEN2_MOE, _QWEN),
    "qwen3": Architecture("qwen3", configs.qwen, names.LLAMA, _USUAL),
    "qwen35": Architecture("qwen3_5_text", configs.qwen3_5, names.QWEN3_5, _QWEN3_5),
    "qwen35moe": Architecture("qwen3_5_moe_text", configs.qwen3_5_moe, names.QWEN3_5, _QWEN3_5),
    "qwen3moe": Architecture("qwen3_moe", configs.qwen3_moe, names.LLAMA, _USUAL),
    "qwen3next": Architecture("qwen3_next", configs.qwen3_next, names.QWEN3_NEXT, _QWEN3_NEXT),
    "smollm3": Architecture("smollm3", configs.smollm3, names.LLAMA, _LLAMA),
    "stablelm": Architecture("stablelm", configs.stablelm, names.LLAMA, _USUAL),
    "starcoder2": Architecture("starcoder2", configs.starcoder2, names.STARCODER2, _USUAL),
    "t5": Architecture("t5", configs.t5, names.T5, (steps.restore_t5,)),
    "t5encoder": Architecture("t5", configs.t5, names.T5, (steps.restore_t5,)),
}


class Model:
    """Raises for an architecture, or a setting, that has no counterpart in transformers."""

    def __init__(self, contents: Contents) -> None:
        general = Metadata(contents, "general.")
        if general.text("type", "model") != "model":
            raise general.refusal("type", "must be model")
        self.architecture = general.text("architecture")
        if self.architecture not in ARCHITECTURES:
            raise general.refusal("architecture", f"fusedops loads {', '.join(ARCHITECTURES)}")
        self._contents, self._row = contents, ARCHITECTURES[self.architecture]
        file = Metadata(contents, self.architecture + ".")
        self._drafting = range(file.layers, file.size("block_count"))
        file.expect("attention.causal", True)
        size, width = file.shape_of("token_embd.weight")
        if file.size("embedding_length") != width:
            raise file.refusal("embedding_length", f"token_embd.weight has {width} columns")
        self.config: configs.Config = {
            "model_type": self._row.model_type,
            "vocab_size": size,
            "tie_word_embeddings": not file.has("output.weight"),
            **vocabulary.token_ids(contents, size),
            **self._row.config(file),
        }
        file.refuse_unused()
        self._settings = file.taken
        self.suppressed = vocabulary.suppressed_ids(contents, size)

    def _is_idle(self, stack: str, number: int, key: str) -> bool:
        """Gemma 4's last layers take their keys and values from others, but may store weights."""
        if stack != "blk":
            return False
        shares = number >= self._drafting.start - self.config.get("num_kv_shared_layers", 0)
        is_shared = shares and key.partition(".")[0] in ("attn_k", "attn_v", "attn_k_norm")
        return number in self._drafting or (is_shared and number < self._drafting.start)

    def _name_of(self, stack: str, number: int, key: str) -> str:
        stored = f"{stack}.{key}" if stack else key
        stem, _, kind = stored.rpartition(".")
        table = self._row.names
        layers = self.config.get("num_decoder_layers") if stack == "dec.blk" else None
        if number < (layers or self._drafting.start):
            if stored in table:
                return table[stored].format(number)
            if stem in table and kind in ("weight", "bias"):
                return f"{table[stem].format(number)}.{kind}"
        name = f"{stack}.{number}.{key}" if stack else key
        raise self._contents.error(name, f"{self.architecture} has no place for this tensor")

    def renamed(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """With the names and the layout that transformers' model has."""
        layers: dict[tuple[str, int], steps.Layer] = defaultdict(dict)
        for name, tensor in tensors.items():
            match = LAYER.fullmatch(name)
            stack, number, key = (match[1], int(match[2]), match[3]) if match else ("", 0, name)
            if name not in self._settings and not self._is_idle(stack, number, key):
                layers[stack, number][key] = tensor
        found: dict[str, Tensor] = {}
        for (stack, number), layer in layers.items():
            try:
                for step in self._row.steps:
                    step(layer, self.config)
            except (IndexError, RuntimeError, TypeError, ValueError) as error:
                place = f"{stack}.{number}" if stack else "its tensors"
                raise self._contents.error(place, str(error)) from None
            for key, tensor in layer.items():
                if found.setdefault(self._name_of(stack, number, key), tensor) is not tensor:
                    raise self._contents.error(key, "it is stored under two names")
        return found
