"""`fusedops quantize`: a checkpoint in another format, or with an adapter merged in."""

from __future__ import annotations

import importlib
import json
import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

from torch import Tensor

from fusedops._export import libraries
from fusedops._export.gguf_file import GgufFile
from fusedops._export.gguf_types import FILE_TYPES
from fusedops._export.shards import write_shards
from fusedops.checkpoints._contents import Contents, needed, read_json
from fusedops.checkpoints._gguf import architectures, imatrix
from fusedops.checkpoints._locating import read
from fusedops.nn._importance import measure_importance

from . import conversion, sources
from .replacing import check_target, check_target_file, new_file, new_folder

FOLDER_FORMATS = (*libraries.COMPRESSED_TENSORS, *libraries.BITSANDBYTES)
_TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*")


def _with_transformers(module: str) -> Any:
    """A GGUF file alone needs none, and its import takes seconds."""
    needed("transformers")
    return importlib.import_module(f"fusedops._export.{module}")


def _checked_format(options: Namespace, contents: Contents, is_file: bool) -> str | None:
    if is_file and contents.kind != "GGUF":
        raise ValueError(
            "OUT.gguf needs a GGUF source, whose metadata it keeps. Make one with llama.cpp's "
            "convert_hf_to_gguf.py, or name a folder as OUT"
        )
    format = options.format and (options.format.upper() if is_file else options.format.lower())
    known, others = (FILE_TYPES, "a folder") if is_file else (FOLDER_FORMATS, "OUT.gguf")
    may_keep_types = options.adapter and is_file == (contents.kind == "GGUF")
    if format not in known and (format or not may_keep_types):
        raise ValueError(f"--format must be one of {', '.join(known)}; other formats need {others}")
    is_searched = format == "int4" or (format or "").startswith("Q") or (is_file and not format)
    if (options.calibration or options.imatrix) and not is_searched:
        raise ValueError("--calibration and --imatrix are for int4 and GGUF's quantized types")
    return format


def _measured(options: Namespace, text: str) -> dict[str, Tensor]:
    model, tokenizer = sources.load_for_text(options.source)
    windows = [*sources.windows_of(text, model, tokenizer, None)]
    bar = needed("tqdm").tqdm(windows, desc="Calibrating", unit="window")
    return measure_importance(model, ({"input_ids": ids, "use_cache": False} for ids in bar))


def _check_names(importance: dict[str, Tensor], names: Any, file: str | None) -> None:
    if file and importance.keys().isdisjoint(names):
        raise ValueError(f"{file}: it has none of this model's weights")


def _to_file(
    options: Namespace, contents: Contents, format: str | None, adapter: Path | None
) -> None:
    out, inputs = Path(options.out).resolve(), {*contents.files.values()}
    check_target_file(out, inputs, options.overwrite)
    architectures.Model(contents)  # others may have tensors that llama.cpp needs as they are
    text = options.calibration and sources.read_text(options.calibration)
    importance = imatrix.read(Path(options.imatrix)) if options.imatrix else {}
    _check_names(importance, contents.entries, options.imatrix)
    merged: Any = None
    if adapter or options.calibration:
        merged = _with_transformers("merging").Merged(contents, adapter)
    file = GgufFile(contents, format, merged, bool(importance or options.calibration))
    with new_file(out) as path:
        if options.calibration:
            importance = merged.as_stored(_measured(options, text))
        file.write(path, importance, sources.best_device())
        check_target_file(out, inputs, options.overwrite)


def _write_settings(merged: Any, folder: Path, quantization: dict[str, Any] | None) -> None:
    contents = merged.contents
    if quantization:
        conversion.write_settings(contents, conversion.dtype_for(contents, None), folder)
    else:
        conversion.copy_companions(contents.path.parent, folder)
    config = read_json(folder / "config.json")
    config |= {"quantization_config": quantization} if quantization else {}
    text_config = config.get("text_config", config)
    if merged.adapter:
        text_config["vocab_size"] = merged.vocabulary
        for pattern in _TOKENIZER_FILES if merged.adapter.added_tokens() else ():
            for file in merged.adapter.folder.glob(pattern):
                shutil.copyfile(file, folder / file.name)
    if merged.untied:
        config["tie_word_embeddings"] = text_config["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _to_folder(
    options: Namespace, contents: Contents, format: str | None, adapter: Path | None
) -> None:
    out, dtype = Path(options.out).resolve(), conversion.dtype_for(contents, None)
    inputs = {*contents.files.values(), *([adapter / "adapter_config.json"] if adapter else [])}
    check_target(out, inputs, options.overwrite)
    text = options.calibration and sources.read_text(options.calibration)
    merged, importance = _with_transformers("merging").Merged(contents, adapter), {}
    if options.imatrix:
        model_type = merged.model.config.model_type
        importance = imatrix.renamed(imatrix.read(Path(options.imatrix)), model_type)
        _check_names(importance, merged.tensors, options.imatrix)
    if format:
        writer = _with_transformers("quantized_folder").QuantizedFolder(merged, format, dtype)
    else:
        writer = _with_transformers("merged_folder").MergedFolder(merged, dtype)
    with new_folder(out) as folder:
        _write_settings(merged, folder, writer.config if format else None)
        importance = _measured(options, text) if options.calibration else importance
        device = sources.best_device()
        items = writer.items(importance, device) if format else writer.items(device)
        write_shards(items, folder, options.shard_size)
        check_target(out, inputs, options.overwrite)


def quantize(options: Namespace) -> int:
    contents = read(sources.local_path(options.source)).whole()
    is_file = options.out.lower().endswith(".gguf")
    format = _checked_format(options, contents, is_file)
    adapter = sources.local_path(options.adapter) if options.adapter else None
    (_to_file if is_file else _to_folder)(options, contents, format, adapter)
    print(f"Wrote {Path(options.out).resolve()}")
    return 0
