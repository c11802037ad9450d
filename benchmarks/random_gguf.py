"""Writes a GGUF file with a real model's shape and random weights: Q4_K, and Q6_K for the head."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
from tokenizers.pre_tokenizers import ByteLevel

import fusedops

HEAD_WIDTH, EXPERTS_USED = 128, 8


class Shape(NamedTuple):
    architecture: str
    layers: int
    width: int
    inner_width: int
    heads: int
    key_heads: int
    vocabulary: int
    experts: int = 0


SHAPES = {
    "llama-3-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128256),
    "qwen3-1.7b": Shape("qwen3", 28, 2048, 6144, 16, 8, 151936),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 768, 32, 4, 151936, 128),
}


def add_settings(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_key_length(HEAD_WIDTH)
    writer.add_value_length(HEAD_WIDTH)
    writer.add_rope_dimension_count(HEAD_WIDTH)
    writer.add_rope_freq_base(5e5)
    writer.add_layer_norm_rms_eps(1e-6)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(EXPERTS_USED)
        writer.add_expert_feed_forward_length(shape.inner_width)

    tokens = ["<s>", "</s>", "ab", *sorted(ByteLevel.alphabet())]
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(tokens + [f"Ġ{at}" for at in range(len(tokens), shape.vocabulary)])
    writer.add_token_types([3, 3] + [1] * (shape.vocabulary - 2))
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)


def tensors_of(shape: Shape, is_mixed: bool) -> Iterator[tuple[str, list[int], str]]:
    """Each one's name, sizes and type."""
    width, inner, keys = shape.width, shape.inner_width, shape.key_heads * HEAD_WIDTH
    yield "token_embd", [shape.vocabulary, width], "Q4_K"
    yield "output", [shape.vocabulary, width], "Q6_K"
    yield "output_norm", [width], "F32"
    stack, suffix = ([shape.experts], "_exps") if shape.experts else ([], "")
    eighth = shape.layers // 8
    for at in range(shape.layers):
        has_more_bits = not eighth <= at < 7 * shape.layers // 8 or (at - eighth) % 3 == 2
        finer = "Q6_K" if is_mixed and has_more_bits else "Q4_K"
        block = {
            "attn_norm": ([width], "F32"),
            "attn_q": ([shape.heads * HEAD_WIDTH, width], "Q4_K"),
            "attn_k": ([keys, width], "Q4_K"),
            "attn_v": ([keys, width], finer),
            "attn_output": ([width, shape.heads * HEAD_WIDTH], "Q4_K"),
            "ffn_norm": ([width], "F32"),
            f"ffn_gate{suffix}": ([*stack, inner, width], "Q4_K"),
            f"ffn_up{suffix}": ([*stack, inner, width], "Q4_K"),
            f"ffn_down{suffix}": ([*stack, width, inner], finer),
        }
        if shape.architecture != "llama":
            block |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), ([HEAD_WIDTH], "F32"))
        if shape.experts:
            block["ffn_gate_inp"] = [shape.experts, width], "F32"
        for name, (sizes, kind) in block.items():
            yield f"blk.{at}.{name}", sizes, kind


def write(path: Path, shape: Shape, is_mixed: bool) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    writer = gguf.GGUFWriter(path, shape.architecture)
    add_settings(writer, shape)
    torch.manual_seed(0)
    for name, sizes, kind in tensors_of(shape, is_mixed):
        if kind == "F32":
            data = torch.randn(sizes) * 0.05 if len(sizes) == 2 else torch.ones(sizes)
        else:  # small beside the embedding, or the sums of so many layers would be noise
            spread = 1 if name == "token_embd" else 0.005
            dense = torch.randn(sizes, device=device, dtype=torch.bfloat16) * spread
            data = fusedops.pack(dense, kind).tensors["data"].cpu()
        writer.add_tensor(f"{name}.weight", data.numpy(), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, help="in place of the real number")
    parser.add_argument("--mixed", action="store_true", help="Q6_K where a Q4_K_M file has it")
    options = parser.parse_args()
    chosen = SHAPES[options.shape]
    write(options.path, chosen._replace(layers=options.layers or chosen.layers), options.mixed)
