"""`fusedops convert`: a dense folder that transformers opens without fusedops."""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedops._core.dtypes import name_of
from fusedops.checkpoints._contents import CheckpointError, Contents, needed
from fusedops.checkpoints._locating import read
from fusedops.checkpoints._rows import Rows, as_dense_checkpoint
from fusedops.checkpoints._safetensors import SIDE_FILES
from fusedops.integrations import enable

_COMPANIONS = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".py", ".spm")


def _without_quantization(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    kept = {
        key: _without_quantization(value, dtype)
        if key.endswith("_config") and isinstance(value, dict)
        else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config", "transformers_weights")
    }
    return kept | {key: name_of(dtype) for key in ("dtype", "torch_dtype") if key in kept}


def _dtype_for(contents: Contents, name: str | None) -> torch.dtype:
    stated = contents.config.get("dtype") or contents.config.get("torch_dtype")
    return getattr(torch, name or (stated if stated in ("float16", "float32") else "bfloat16"))


def _from_safetensors(contents: Contents, dtype: torch.dtype, folder: Path) -> dict[str, Tensor]:
    source = next(iter(contents.files.values())).parent
    if not contents.config:
        raise CheckpointError(f"{source / 'config.json'}: there is no such file")
    for file in source.iterdir():
        is_theirs = file.name in SIDE_FILES or file.name.endswith(".index.json")
        if file.suffix in _COMPANIONS and file.is_file() and not is_theirs:
            shutil.copyfile(file, folder / file.name)
    config = _without_quantization(contents.config | {"dtype": None}, dtype)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return as_dense_checkpoint(contents)[0]


def _from_gguf(contents: Contents, dtype: torch.dtype, folder: Path) -> dict[str, Tensor]:
    """Only transformers knows which model a GGUF file's names and settings stand for."""
    with enable("transformers", packed=True):
        import transformers
        from transformers.conversion_mapping import get_model_conversion_mapping

        from fusedops.integrations._placing import Arranged

        file = next(iter(contents.files.values()))
        config = transformers.AutoConfig.from_pretrained(file.parent, gguf_file=file.name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(file.parent, gguf_file=file.name)
    kind = (
        transformers.AutoModelForSeq2SeqLM
        if config.is_encoder_decoder
        else transformers.AutoModelForCausalLM
    )
    stated = getattr(transformers, config.architectures[0]) if config.architectures else None
    with torch.device("meta"):
        model = stated(config) if stated else kind.from_config(config)
    arranged = Arranged(contents, model, get_model_conversion_mapping(model), is_lazy=True)
    config.architectures, config.dtype = [type(model).__name__], dtype
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return {name: own for name, own in arranged.tensors.items() if name not in arranged.ties}


def _release_pages(files: Iterable[Path]) -> None:
    """Pages of a mapped file count as the process's memory until they are given back."""
    names, libc = {str(file.resolve()) for file in files}, ctypes.CDLL(None)
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        addresses, *_, name = line.split(maxsplit=5)
        if name in names:  # nothing has written to these
            start, end = (int(own, 16) for own in addresses.split("-"))
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _write_shards(
    tensors: dict[str, Tensor],
    contents: Contents,
    dtype: torch.dtype,
    folder: Path,
    most_bytes: int,
) -> None:
    def size_of(tensor: Tensor) -> int:
        return tensor.numel() * (dtype.itemsize if isinstance(tensor, Rows) else tensor.itemsize)

    shards: list[list[str]] = [[]]
    filled = 0
    for name, tensor in tensors.items():
        if shards[-1] and filled + size_of(tensor) > most_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size_of(tensor)

    total, places, files = sum(map(size_of, tensors.values())), {}, {*contents.files.values()}
    with needed("tqdm").tqdm(total=total, unit="B", unit_scale=True, desc="Converting") as bar:
        for at, names in enumerate(shards):
            file = (
                f"model-{at + 1:05}-of-{len(shards):05}.safetensors"
                if len(shards) > 1
                else "model.safetensors"
            )
            shard = {}
            for name in names:
                own = tensors[name]
                values = own.dense(dtype) if isinstance(own, Rows) else own
                is_fresh = isinstance(own, Rows) and own.is_packed
                shard[name] = (
                    values.contiguous()
                    if is_fresh
                    else values.clone(memory_format=torch.contiguous_format)
                )
                places[name] = file
                del values
                _release_pages(files)
                bar.update(size_of(own))
            needed("safetensors.torch").save_file(shard, folder / file, {"format": "pt"})
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _check_target(out: Path, contents: Contents, overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise FileExistsError(f"{out} is a file, but must be a folder")
    for kept in (
        Path.cwd(),
        *(
            own
            for file in set(contents.files.values())
            for own in (file.resolve(), file.parent.resolve())
        ),
    ):
        if kept.is_relative_to(out):
            raise FileExistsError(f"{out} cannot be replaced, because {kept} would go with it")
    if out.exists() and any(out.iterdir()):
        if not overwrite:
            raise FileExistsError(f"{out} is not empty; pass --overwrite to replace it")
        if any(own.is_dir() and not own.name.startswith(".") for own in out.iterdir()):
            raise FileExistsError(f"{out} has folders in it, so it is not only a model to replace")


def convert(
    path: str, target: str, dtype_name: str | None, most_bytes: int, overwrite: bool
) -> int:
    contents, out = read(path).whole(), Path(target).resolve()
    if not contents.entries:
        raise CheckpointError(f"{path}: it has no tensors")
    _check_target(out, contents, overwrite)
    dtype = _dtype_for(contents, dtype_name)
    out.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, so that the whole folder appears in one rename.
    with tempfile.TemporaryDirectory(
        prefix=f".{out.name}.", suffix=".partial", dir=out.parent
    ) as work:
        (folder := Path(work, "new")).mkdir()
        tensors = (_from_gguf if contents.kind == "GGUF" else _from_safetensors)(
            contents, dtype, folder
        )
        _write_shards(tensors, contents, dtype, folder, most_bytes)
        _check_target(out, contents, overwrite)
        if out.exists():
            os.rename(out, Path(work, "old"))
        os.rename(folder, out)
    print(f"Wrote {out}")
    return 0
