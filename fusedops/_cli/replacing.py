"""Writes a model's folder or file whole or not at all, and leaves other files alone."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from fusedops.checkpoints._safetensors import SIDE_FILES

# What an older model leaves, and a loader would take for a part of the new one.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "model.safetensors", "model.safetensors.index.json"),
    *("model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("pytorch_model-*-of-*.bin", "tokenizer.json", "tokenizer.model", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    *("modules.json", "preprocessor_config.json", "processor_config.json", *SIDE_FILES),
)


def check_target(out: Path, sources: Iterable[Path], overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise FileExistsError(f"{out} is a file, but must be a folder")
    for source in sources:
        for kept in (source.resolve(), source.parent.resolve()):
            if kept.is_relative_to(out):
                raise FileExistsError(f"{out} cannot be replaced, because {kept} would go with it")
    if out.exists() and not overwrite and {*out.iterdir()} - {_work_folder(out)}:
        raise FileExistsError(f"{out} is not empty; pass --overwrite to replace its model")
    if (out / "adapter_config.json").exists():
        raise FileExistsError(f"{out} holds an adapter, which would be applied to the model")


def check_target_file(out: Path, sources: Iterable[Path], overwrite: bool) -> None:
    if out.is_dir():
        raise FileExistsError(f"{out} is a folder, but must be a file")
    if out.exists() and any(map(out.samefile, sources)):
        raise FileExistsError(f"{out} cannot be replaced, because it is the source")
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists; pass --overwrite to replace it")


def _work_folder(out: Path) -> Path:
    """On the file system of `out`, so that files move by renaming."""
    is_inside = out.is_dir() and (os.path.ismount(out) or not os.access(out.parent, os.W_OK))
    return (out if is_inside else out.parent) / f".{out.name[:200]}.partial"


def _move_in(work: Path, out: Path) -> None:
    """Can be called again after it was stopped anywhere.

    config.json goes first and comes last, so no loader opens a mixture of two models.
    """
    complete, moving = work / "complete", work / "moving"
    if complete.exists() and not out.exists():
        os.rename(complete, out)
    elif complete.exists():
        for old in (file for pattern in _MODEL_FILES for file in [*out.glob(pattern)]):
            old.unlink()
        os.rename(complete, moving)
    files = [file for file in moving.rglob("*") if file.is_file()]
    for file in sorted(files, key=lambda file: file == moving / "config.json"):
        target = out / file.relative_to(moving)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # or a copy across file systems would follow a link
        shutil.move(file, target)


def _flush(folder: Path) -> None:
    """A full disk may show only now."""
    for file in folder.rglob("*"):
        if file.is_file():
            with file.open("rb") as written:
                os.fsync(written.fileno())


@contextlib.contextmanager
def _locked(work: Path, out: Path) -> Iterator[None]:
    work.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(work, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another process is writing {out}") from None
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Gives an empty folder, whose files take the place of the model in `out` after the block."""
    work = _work_folder(out)
    with _locked(work, out):
        _move_in(work, out)  # if an earlier run was killed at that
        shutil.rmtree(work / "moving", ignore_errors=True)
        shutil.rmtree(work / "new", ignore_errors=True)
        try:
            (work / "new").mkdir()
            yield work / "new"
            _flush(work / "new")
            os.rename(work / "new", work / "complete")
            _move_in(work, out)
        finally:
            _move_in(work, out)  # an interrupt must not leave it half done
            shutil.rmtree(work)


@contextlib.contextmanager
def new_file(out: Path) -> Iterator[Path]:
    """Gives a path, whose file takes the place of `out` after the block."""
    work = _work_folder(out)
    with _locked(work, out):
        try:
            yield work / out.name
            _flush(work)
            os.replace(work / out.name, out)
        finally:
            shutil.rmtree(work)
