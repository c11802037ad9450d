"""`fusedops convert`: a dense folder that transformers or diffusers opens without fusedops."""

from __future__ import annotations

import functools
import importlib.util
import json
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedops._core.dtypes import name_of
from fusedops._export.shards import Item, write_shards
from fusedops.checkpoints._contents import CheckpointError, Contents, needed
from fusedops.checkpoints._locating import read
from fusedops.checkpoints._rows import Rows, as_dense_checkpoint
from fusedops.checkpoints._safetensors import CONFIG_KEYS, SIDE_FILES

from .replacing import check_target, new_folder
from .sources import OTHER_WEIGHTS, local_path

_WEIGHTS = re.compile(rf".*\.(safetensors|{'|'.join(OTHER_WEIGHTS)}|index\.json)", re.IGNORECASE)
_NOT_COPIED = ("README.md", "quantization_config.json", *SIDE_FILES)  # they tell of quantizing
_LARGEST_COMPANION = 2**28  # bytes; many times the largest tokenizer
# Chat templates, and sentence-transformers' modules such as 1_Pooling.
_FOLDERS = re.compile(r"additional_chat_templates|\d+_\w+")


def _without_quantization(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    kept = {
        key: _without_quantization(value, dtype)
        if key.endswith("_config") and isinstance(value, dict)
        else value
        for key, value in config.items()
        if key not in (*CONFIG_KEYS, "transformers_weights")
    }
    return kept | {key: name_of(dtype) for key in ("dtype", "torch_dtype") if key in kept}


def _is_diffusers(contents: Contents) -> bool:
    return "_diffusers_version" in contents.config


def dtype_for(contents: Contents, name: str | None) -> torch.dtype:
    stated = contents.config.get("dtype") or contents.config.get("torch_dtype")
    return getattr(torch, name or (stated if stated in ("float16", "float32") else "bfloat16"))


def copy_companions(source: Path, folder: Path) -> None:
    """Tokenizers name their files as they like, so this takes all but weights."""
    for path in source.iterdir():
        if path.is_dir() and (_FOLDERS.fullmatch(path.name) or (path / "__init__.py").is_file()):
            if not folder.is_relative_to(path.resolve()):
                shutil.copytree(path, folder / path.name, copy_function=shutil.copyfile)
        elif path.is_file() and path.stat().st_size <= _LARGEST_COMPANION:
            is_left = path.name.startswith(".") or path.name in _NOT_COPIED
            if not is_left and not _WEIGHTS.fullmatch(path.name):
                shutil.copyfile(path, folder / path.name)


def _whole_model() -> Any:
    """Imports transformers."""
    from fusedops.integrations import _whole_model

    return _whole_model


def _from_safetensors(contents: Contents, dtype: torch.dtype, folder: Path) -> dict[str, Tensor]:
    source = contents.path.parent
    if not contents.config:
        raise CheckpointError(f"{source / 'config.json'}: there is no such file")
    with_dtype = {} if _is_diffusers(contents) else {"dtype": None}
    config = _without_quantization(contents.config | with_dtype, dtype)
    copy_companions(source, folder)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    may_be_known = "model_type" in config and importlib.util.find_spec("transformers")
    if not (may_be_known and _whole_model().check(contents, folder / "config.json")):
        print("Not checked for missing tensors: transformers lacks this model", file=sys.stderr)
    return as_dense_checkpoint(contents)[0]


def write_settings(contents: Contents, dtype: torch.dtype, folder: Path) -> dict[str, Tensor]:
    """Writes a dense model's configs and tokenizer, and gives its tensors."""
    if contents.kind == "GGUF":
        return _whole_model().from_gguf(contents, dtype, folder)
    return _from_safetensors(contents, dtype, folder)


def _dense_items(
    tensors: dict[str, Tensor], contents: Contents, dtype: torch.dtype
) -> Iterator[Item]:
    def values_of(tensor: Tensor) -> Tensor:
        values = tensor.dense(dtype) if isinstance(tensor, Rows) else tensor
        is_fresh = isinstance(tensor, Rows) and tensor.is_packed
        return (
            values.contiguous() if is_fresh else values.clone(memory_format=torch.contiguous_format)
        )

    sizes = [
        tensor.numel() * (dtype if isinstance(tensor, Rows) else tensor).itemsize
        for tensor in tensors.values()
    ]
    with needed("tqdm").tqdm(total=sum(sizes), unit="B", unit_scale=True, desc="Converting") as bar:
        for (name, tensor), size in zip(tensors.items(), sizes, strict=True):
            yield Item(name, size, functools.partial(values_of, tensor))
            contents.release_pages()
            bar.update(size)


def convert(
    path: str, target: str, dtype_name: str | None, most_bytes: int, overwrite: bool
) -> int:
    if target.lower().endswith(".gguf"):
        raise ValueError(f"convert writes a folder. For {target}, use `fusedops quantize`")
    contents, out = read(local_path(path)).whole(), Path(target).resolve()
    if not contents.entries:
        raise CheckpointError(f"{path}: it has no tensors")
    sources, dtype = {*contents.files.values()}, dtype_for(contents, dtype_name)
    check_target(out, sources, overwrite)
    with new_folder(out) as folder:
        items = _dense_items(write_settings(contents, dtype, folder), contents, dtype)
        stem = "diffusion_pytorch_model" if _is_diffusers(contents) else "model"
        write_shards(items, folder, most_bytes, stem)
        check_target(out, sources, overwrite)
    print(f"Wrote {out}")
    return 0
