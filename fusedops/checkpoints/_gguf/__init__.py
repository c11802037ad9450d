"""GGUF files: their tensors, and the transformers model and tokenizer that they stand for."""
