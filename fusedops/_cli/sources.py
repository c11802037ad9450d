"""From what a user names, a path or a model on the Hub, to files or to a loaded model."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedops import integrations
from fusedops._runtime.paths import quickest_dtype
from fusedops.checkpoints import _locating
from fusedops.checkpoints._contents import needed

_WINDOW = 512  # tokens
# The suffixes of other copies of the weights, which a repository may also hold.
OTHER_WEIGHTS = (
    "bin", "pt", "pth", "ckpt", "gguf", "onnx", "onnx_data", "h5", "msgpack", "npz", "ot", "tflite",
)  # fmt: skip
_EXTRAS = (".*", "README.md", "runs/*", "*.mlmodel")


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def split_name(model: str) -> tuple[str, str | None]:
    """The name that `from_pretrained` takes, and its `gguf_file`."""
    path = Path(model)
    name, _, file = model.rpartition(":")
    if path.exists():
        found = _locating.checkpoint_at(path)
        return str(found.parent), found.name if _locating.is_gguf(found) else None
    if name and file.lower().endswith(".gguf"):
        return name, file
    if model.startswith((".", "/")) or path.suffix.lower() in (".gguf", ".safetensors"):
        raise FileNotFoundError(f"{model}: there is no such file or folder")
    return model, None


def local_path(model: str) -> Path:
    """Downloads it, if it is a name on the Hub."""
    if Path(model).exists() or model.startswith((".", "/")):
        return Path(model)
    name, file = split_name(model)
    if file and Path(name).is_dir():
        return Path(name, file)
    hub = needed("huggingface_hub")
    try:
        if file:
            for part in _locating.part_names(Path(file)):
                found = hub.hf_hub_download(name, str(part))
            return Path(found)
        left_out = [*(f"*.{suffix}" for suffix in OTHER_WEIGHTS), "*/*.safetensors", *_EXTRAS]
        return Path(hub.snapshot_download(name, ignore_patterns=left_out))
    except Exception as error:  # its HTTP library's are no OSError
        cause = " ".join(str(error).split())
        raise FileNotFoundError(
            f"{model}: there is no such path, nor could the Hub give it: {cause}"
        ) from None


def load(model: str, format: str | None = None, dtype: Any = None) -> tuple[Any, Any]:
    """A packed model, and its tokenizer."""
    name, file = split_name(model)
    source = {"gguf_file": file} if file else {}
    # A replay needs no kernels from the Hub, and looking for them fails without a network.
    options: dict[str, Any] = {"use_kernels": False} | ({"dtype": dtype} if dtype else {})
    if format and file:
        raise ValueError(f"--format is for a dense model, but {model} is a GGUF file")
    if format:
        options["quantization_config"] = integrations.quantization_config(format, embeddings=True)
        options["dtype"] = quickest_dtype(best_device(), has_no_dense_products=lambda: True)
    with integrations.enable("transformers", packed=True):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name, **source)
        loaded = AutoModelForCausalLM.from_pretrained(name, device_map="auto", **source, **options)
    return loaded, tokenizer


def load_for_text(model: str) -> tuple[Any, Any]:
    """Most CPUs multiply dense 16-bit weights very slowly."""
    return load(model, dtype=torch.float32 if best_device().type == "cpu" else None)


def read_text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path}: it is not UTF-8: {error}") from None


def windows_of(text: str, model: Any, tokenizer: Any, most_tokens: int | None) -> Iterator[Tensor]:
    """Rows of token ids. Each starts as the tokenizer starts a text."""
    start = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:most_tokens]
    if len(start) + len(ids) < 2:
        raise ValueError("the text needs two tokens or more")
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    size = min(_WINDOW, positions or _WINDOW) - len(start)
    for first in range(0, len(ids), size):
        yield torch.tensor([start + ids[first : first + size]], device=model.device)
