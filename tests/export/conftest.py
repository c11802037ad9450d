import gguf_files
import numpy as np
import pytest

TOKENS = [*map(chr, range(33, 126)), "Ġ", "ab", "<s>"]  # the first of the last three is a space


def _write_llama(path, layers=2, width=256, experts=0, is_tied=False):
    """In float32, and whole enough for llama.cpp. Some columns have far larger inputs."""
    settings = {"block_count": layers, "context_length": 256, "embedding_length": width}
    settings |= {"feed_forward_length": 256, "attention.layer_norm_rms_epsilon": 1e-5}
    settings |= {"attention.head_count": width // 32, "attention.head_count_kv": 1}
    settings |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    tokenizer = {"model": "gpt2", "pre": "gpt-2", "tokens": TOKENS, "merges": ["a b"]}
    tokenizer |= {"token_type": [1] * 95 + [3], "bos_token_id": 95, "eos_token_id": 95}
    keys = {f"llama.{key}": value for key, value in settings.items()}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}

    block = dict.fromkeys(("attn_q", "attn_output"), (width, width))
    block |= dict.fromkeys(("attn_k", "attn_v"), (32, width))
    block |= dict.fromkeys(("attn_norm", "ffn_norm"), (width,))
    dense = {"ffn_gate": (256, width), "ffn_up": (256, width), "ffn_down": (width, 256)}
    stacks = {f"{name}_exps": (experts, *shape) for name, shape in dense.items()}
    block |= stacks | {"ffn_gate_inp": (experts, width)} if experts else dense
    shapes = {"token_embd": (96, width), "output_norm": (width,)}
    shapes |= {} if is_tied else {"output": (96, width)}
    shapes |= {f"blk.{at}.{name}": shape for at in range(layers) for name, shape in block.items()}
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": random.normal(0, 0.04, shape)
        if len(shape) > 1
        else random.lognormal(-0.5, 0.8, shape)
        for name, shape in shapes.items()
    }
    return gguf_files.write(path, keys | {"general.name": "Ünïcode", "a.list": [1.5, 2.5]}, tensors)


@pytest.fixture(scope="session")
def write_llama():
    return _write_llama


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return _write_llama(tmp_path_factory.mktemp("llama") / "model.gguf")


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    letters = np.random.default_rng(1).choice([*"abcdefghijklmnop  "], 700)
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text("".join(letters))
    return path
