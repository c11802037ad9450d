"""Small model files with random weights, written with the formats' own libraries."""

import itertools

import gguf
import numpy as np
import torch

from fusedops._formats import samples

WIDTH, VOCABULARY = 256, 32
_TYPES = ("Q4_K", "Q6_K", "Q8_0", "Q4_0", "IQ4_XS", "Q2_K")


def write_gguf(path, architecture):
    """One block of "llama", which transformers loads through NumPy, or of "lfm2", through torch."""
    writer, is_lfm2 = gguf.GGUFWriter(path, architecture), architecture == "lfm2"
    writer.add_name(architecture)
    writer.add_context_length(64)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(4)
    writer.add_head_count_kv([4] if is_lfm2 else 4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(10000.0)
    writer.add_shortconv_l_cache(3)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([f"t{number}" for number in range(VOCABULARY)])

    layers = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    rows = {"token_embd": VOCABULARY} | {f"blk.0.{name}": WIDTH for name in layers}
    torch.manual_seed(0)
    for (name, count), qtype in zip(rows.items(), itertools.cycle(_TYPES)):
        data = samples.gguf((count, WIDTH), "cpu", qtype)[0].numpy()
        writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType[qtype])
    norms = dict.fromkeys(("blk.0.attn_norm", "blk.0.ffn_norm"), WIDTH)
    norms["token_embd_norm" if is_lfm2 else "output_norm"] = WIDTH
    if is_lfm2:
        norms |= dict.fromkeys(("blk.0.attn_q_norm", "blk.0.attn_k_norm"), WIDTH // 4)
    for name, size in norms.items():
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return len(rows)


def write_language_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = ["?", "the", "a", "is", "of", "name", "block", "in"]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="?").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(words), "n_embd": 256, "n_layer": 2, "n_head": 2, "n_positions": 256}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
