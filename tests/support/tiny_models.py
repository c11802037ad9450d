"""A small language model with random weights, and its tokenizer."""

import torch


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
