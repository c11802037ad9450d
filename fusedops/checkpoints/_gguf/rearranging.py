"""Steps that undo what llama.cpp's converter did to one layer's tensors.

Each changes `layer` in place, whose keys are like "attn_q.weight". Moving whole rows keeps a weight
packed: see _rows.py.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._rows import Rows
from .configs import Config

Layer = dict[str, Tensor]
Step = Callable[[Layer, Config], None]
_KINDS = ("weight", "bias")


def _change(layer: Layer, stem: str, function: Callable[[Tensor], Tensor]) -> None:
    for name in (stem, *(f"{stem}.{kind}" for kind in _KINDS)):
        if name in layer:
            try:
                layer[name] = function(layer[name])
            except (IndexError, RuntimeError) as error:
                shape = [*layer[name].shape]
                raise ValueError(f"{name} has shape {shape}, which does not fit") from error


def _swapped(count: int, *sizes: int) -> Tensor:
    """The numbers up to `count`, in these sizes, with the second and third axis swapped."""
    return torch.arange(count).view(sizes).transpose(1, 2).flatten()


def _grouped_by_head(rows: Tensor, heads: int, sizes: list[int]) -> Tensor:
    """From all heads' first part and then their next, to all parts of one head after another."""
    parts = torch.arange(len(rows)).split([heads * size for size in sizes])
    return rows[torch.cat([part.view(heads, -1) for part in parts], 1).flatten()]


def split_qkv(layer: Layer, config: Config) -> None:
    """The converter's `--fuse-qkv`. In Qwen's hybrids, queries come with as many gates."""
    if "attn_qkv.weight" not in layer or "attn_output.weight" not in layer:
        return
    queries = layer["attn_output.weight"].shape[-1] * (1 + ("linear_key_head_dim" in config))
    for kind in _KINDS:
        if (rows := layer.pop(f"attn_qkv.{kind}", None)) is not None:
            ends = [queries, (len(rows) + queries) // 2]
            for part, numbers in zip(
                "qkv", torch.arange(len(rows)).tensor_split(ends), strict=True
            ):
                layer[f"attn_{part}.{kind}"] = rows[numbers]


def rotate_halves(layer: Layer, config: Config) -> None:
    """llama.cpp rotates neighbours, where transformers rotates a head's two halves."""
    pairs = config["head_dim"] // 2
    for stem in ("attn_q", "attn_k"):
        _change(layer, stem, lambda rows: rows[_swapped(len(rows), -1, pairs, 2)])


def fill_output_bias(layer: Layer, config: Config) -> None:
    """One setting of transformers gives all four projections a bias."""
    if config.get("attention_bias") and "attn_output.weight" in layer:
        layer.setdefault("attn_output.bias", torch.zeros(len(layer["attn_output.weight"])))


def center_norms(layer: Layer, config: Config) -> None:
    """These models add 1 to a norm's weight, which the converter has done already."""
    for name in layer:
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            layer[name] = layer[name].float() - 1


def _gates_and_ups(layer: Layer) -> dict[str, list[Tensor]]:
    return {
        f"ffn_gate_up_exps.{kind}": [layer.pop(name) for name in names]
        for kind in _KINDS
        if layer.keys() >= {*(names := [f"ffn_gate_exps.{kind}", f"ffn_up_exps.{kind}"])}
    }


def join_experts(layer: Layer, config: Config) -> None:
    layer |= {name: torch.cat(halves, 1) for name, halves in _gates_and_ups(layer).items()}


def interleave_experts(layer: Layer, config: Config) -> None:
    for name, halves in _gates_and_ups(layer).items():
        layer[name] = torch.stack(halves, 2).flatten(1, 2)


def _transposing(*names: str) -> Step:
    def transpose(layer: Layer, config: Config) -> None:
        layer |= {name: layer[name].mT for name in names if name in layer}

    return transpose


transpose_experts = _transposing("ffn_gate_up_exps.weight", "ffn_down_exps.weight")
transpose_layers = _transposing(
    *(f"{stem}.weight" for stem in ("attn_qkv", "attn_output", "ffn_up", "ffn_down"))
)


def widen_shared_gate(layer: Layer, config: Config) -> None:
    _change(layer, "ffn_gate_inp_shexp", lambda gate: gate.reshape(1, gate.shape[-1]))


def restore_recurrence(layer: Layer, config: Config) -> None:
    """The converter drops a convolution's middle axis, and stores `-exp(A_log)`."""
    for name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
        _change(layer, name, lambda kernel: kernel.reshape(len(kernel), 1, -1))
    _change(layer, "ssm_a", lambda decay: (-decay.float()).log())


def _delta_net_sizes(config: Config) -> tuple[int, int, int, int]:
    """The key heads, the value heads of each, and the widths of the two kinds."""
    heads, widths = config["linear_num_key_heads"], ("linear_key_head_dim", "linear_value_head_dim")
    return heads, config["linear_num_value_heads"] // heads, config[widths[0]], config[widths[1]]


def join_qkvz(layer: Layer, config: Config) -> None:
    heads, values, key_width, value_width = _delta_net_sizes(config)
    if "attn_qkv.weight" in layer and "attn_gate.weight" in layer:
        rows = torch.cat([layer.pop("attn_qkv.weight"), layer.pop("attn_gate.weight")])
        sizes = [key_width] * 2 + [values * value_width] * 2
        layer["ssm_in.weight"] = _grouped_by_head(rows, heads, sizes)


def group_value_heads(layer: Layer, config: Config) -> None:
    """The file has each key head's first value head, then each one's second, and so on."""
    heads, values, key_width, width = _delta_net_sizes(config)
    keys = 2 * heads * key_width
    for joined, names, cut in [
        ("attn_qkv_gate", ("attn_qkv", "attn_gate"), keys + heads * values * width),
        ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), heads * values),
    ]:
        if (rows := layer.pop(f"{joined}.weight", None)) is not None:
            layer |= {f"{names[0]}.weight": rows[:cut], f"{names[1]}.weight": rows[cut:]}
    if values == 1:
        return

    def order(count: int, skipped: int = 0) -> Tensor:
        moved = _swapped(count - skipped, 1, values, heads, -1)
        return torch.cat([torch.arange(skipped), skipped + moved])

    for stem in ("attn_qkv", "ssm_conv1d"):
        _change(layer, stem, lambda rows: rows[order(len(rows), keys)])
    for stem in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
        _change(layer, stem, lambda rows: rows[order(len(rows))])
    _change(layer, "ssm_out", lambda rows: Rows.with_columns(rows, order(rows.shape[-1])))


def join_latent_halves(layer: Layer, config: Config) -> None:
    """The keys' half is stored transposed, with blocks that run across rows, so it is decoded."""
    if "attn_k_b.weight" in layer and "attn_v_b.weight" in layer:
        halves = layer.pop("attn_k_b.weight"), layer.pop("attn_v_b.weight")
        if "attn_kv_b.weight" not in layer:
            keys, values = map(Rows.decoded_on_purpose, halves)
            layer["attn_kv_b.weight"] = torch.cat([keys.mT, values], 1).flatten(0, 1)


def complete_gemma4(layer: Layer, config: Config) -> None:
    """A scale may be absent, or with NVFP4 be a part of the experts' weight."""
    if "attn_norm.weight" in layer:
        layer.setdefault("layer_output_scale.weight", torch.ones(1))
    if "ffn_gate_inp.weight" in layer:
        layer.setdefault("ffn_down_exps.scale", torch.ones(config["num_experts"]))


def _group_qkv(layer: Layer, config: Config, groups: int) -> None:
    heads = config["num_attention_heads"]
    width = config["hidden_size"] // heads
    sizes = [heads // groups * width, width, width]
    _change(layer, "attn_qkv", lambda rows: _grouped_by_head(rows, groups, sizes))


def restore_bloom(layer: Layer, config: Config) -> None:
    _group_qkv(layer, config, config["num_attention_heads"])


def restore_falcon(layer: Layer, config: Config) -> None:
    _group_qkv(layer, config, config["num_kv_heads"])
    for kind in _KINDS:
        if f"attn_norm_2.{kind}" in layer and f"attn_norm.{kind}" in layer:
            layer[f"attn_norm_1.{kind}"] = layer.pop(f"attn_norm.{kind}")


def restore_t5(layer: Layer, config: Config) -> None:
    layer.pop("cross_attn_rel_b.weight", None)  # the first checkpoints have one that nothing uses
    if "ffn_up.weight" in layer and "ffn_gate.weight" not in layer:
        layer["ffn_only.weight"] = layer.pop("ffn_up.weight")
