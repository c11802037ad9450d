"""What `fusedops convert` does to folders. test_from_pretrained.py checks its values."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import written
from backends import run_python

import fusedops
from fusedops._cli.main import main
from fusedops._cli.replacing import new_folder

pytestmark = pytest.mark.xdist_group("hosts")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    written.awq(folder := tmp_path_factory.mktemp("models") / "awq", "llama")
    (folder / "tokenizer.json").write_text("{}")
    return folder


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


def test_the_folder_that_it_writes(source, tmp_path, capsys):
    assert convert(source, tmp_path / "new/out", "--dtype=float16") == 0
    assert "100%" in capsys.readouterr().err
    names = sorted(path.name for path in tmp_path.glob("new/**/*"))
    assert names == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "out",
        "tokenizer.json",
    ]
    config = json.loads((tmp_path / "new/out/config.json").read_text())
    assert config["dtype"] == "float16" and "quantization_config" not in config
    assert written.load(tmp_path / "new/out", dtype="auto").dtype == torch.float16


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


def test_it_overwrites_only_when_told_and_never_its_source(source, tmp_path, capsys):
    touch(tmp_path, ["out/model.safetensors", "tuned/adapter_config.json"])
    for arguments, message in [
        ([tmp_path / "out"], "pass --overwrite"),
        ([tmp_path / "out/model.safetensors", "--overwrite"], "is a file"),
        ([tmp_path / "tuned", "--overwrite"], "holds an adapter"),
        ([source, "--overwrite"], "would go with it"),
        ([source.parent, "--overwrite"], "would go with it"),
    ]:
        assert convert(source, *arguments) == 1
        assert message in capsys.readouterr().err
    assert (tmp_path / "out/model.safetensors").read_text() == "{}"


def test_overwriting_deletes_the_old_models_files_and_no_others(source, tmp_path):
    others = {
        ".git/HEAD",
        "notes.docx",
        "README.md",
        "another.gguf",
        "lora.safetensors",
        "a/b.json",
    }
    old = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "vocab.json"]
    touch(tmp_path / "out", [*others, *old, "pytorch_model.bin", "quantize_config.json"])
    assert convert(source, tmp_path / "out", "--overwrite") == 0
    assert files_in(tmp_path / "out") == others | files_in(source)


def test_it_keeps_the_tokenizers_and_the_modules_files(source, tmp_path):
    kept = {"additional_chat_templates/tool_use.jinja", "bpe.codes", "tokenizer.model.v3"}
    kept |= {"1_Pooling/config.json", "2_Dense/model.safetensors", "LICENSE"}
    copy = shutil.copytree(source, tmp_path / "in")
    touch(copy, [*kept, "original/consolidated.pth", "training_args.bin", ".git/HEAD"])
    assert convert(copy, tmp_path / "out") == 0
    assert files_in(tmp_path / "out") == kept | files_in(source)


@pytest.mark.parametrize("missing", ["model.layers.1.mlp.", "lm_head", "model.norm"])
def test_a_checkpoint_that_lacks_a_part_is_refused(source, tmp_path, capsys, missing):
    copy = shutil.copytree(source, tmp_path / "in")
    written.edit_tensors(copy, lambda all: [all.pop(key) for key in [*all] if missing in key])
    assert convert(copy, tmp_path / "out") == 1
    assert "the checkpoint lacks it" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize(
    "names",
    [
        [f"model-{at:05}-of-00002.safetensors" for at in (0, 1, 2)],
        [f"model-{at:05}-of-000003.safetensors" for at in (1, 2, 3)],
        [f"model-{at}-of-3.safetensors" for at in (1, 2, 3)],
        ["first.safetensors", "second.safetensors", "third.safetensors"],
    ],
    ids=["from zero", "six digits", "unpadded", "unnumbered"],
)
def test_any_shard_gives_the_whole_model(source, tmp_path, names):
    copy = shutil.copytree(source, tmp_path / "in", ignore=shutil.ignore_patterns("model.*"))
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    places = {key: names[at % 3] for at, key in enumerate(tensors)}
    for name in names:
        shard = {key: tensors[key] for key in tensors if places[key] == name}
        safetensors.torch.save_file(shard, copy / name)
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    expected = fusedops.checkpoints.load(source).keys()
    assert convert(copy / names[1], tmp_path / "out") == 0
    assert safetensors.torch.load_file(tmp_path / "out/model.safetensors").keys() == expected
    if "-of-" in names[0]:
        (copy / "model.safetensors.index.json").unlink()
        assert fusedops.checkpoints.load(copy / names[1]).keys() == expected


@pytest.mark.parametrize("renames", range(1, 7))
def test_an_interrupt_while_files_move_leaves_the_new_model(source, tmp_path, monkeypatch, renames):
    touch(tmp_path / "out", old := {"config.json", "model-00001-of-00002.safetensors"})
    rename, count = os.rename, itertools.count(1)

    def interrupted(*paths):
        rename(*paths)
        found = files_in(tmp_path / "out")
        assert "config.json" not in found or found in (old, files_in(source))
        is_naming_a_shard = Path(paths[1]).parent.name == "new"
        if not is_naming_a_shard and next(count) == renames:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "rename", interrupted)
    assert convert(source, tmp_path / "out", "--overwrite") == 130
    assert files_in(tmp_path / "out") == files_in(source) and os.listdir(tmp_path) == ["out"]


def test_a_mount_point_is_filled_from_inside(source, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    rename = os.rename

    def within_the_mount(*paths):
        assert all(out in Path(path).parents for path in paths)
        rename(*paths)

    monkeypatch.setattr(os.path, "ismount", lambda path: path == out)
    monkeypatch.setattr(os, "rename", within_the_mount)
    assert convert(source, out) == 0
    assert {*os.listdir(out)} == files_in(source)


def test_a_kill_or_a_full_disk(tmp_path):
    """Without a model to check against, so that the processes need not import transformers."""
    (folder := tmp_path / "in").mkdir()
    safetensors.torch.save_file({"weight": torch.ones(100, 100)}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"a": 1}')
    start = (
        "import os, resource, sys, safetensors.torch as files; sys.modules['transformers'] = None"
    )
    kill = "files.save_file = lambda *_: os.kill(os.getpid(), {})".format
    full = "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    end = "from fusedops._cli.main import main; sys.exit(main(sys.argv[1:]))"
    for trouble, last_line in [(kill(15), "interrupted"), (full, "File too large"), (kill(9), "")]:
        command = [
            sys.executable,
            "-c",
            f"{start}; {trouble}\n{end}",
            "convert",
            folder,
            tmp_path / "out",
        ]
        ran = subprocess.run(command, capture_output=True, text=True, cwd=folder)
        assert ran.returncode and "Traceback" not in ran.stderr
        assert last_line in ran.stderr.splitlines()[-1]
        assert len(os.listdir(tmp_path)) == (1 if last_line else 2)
    assert convert(folder, tmp_path / "out") == 0
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


def test_two_runs_do_not_share_a_folder(source, tmp_path, capsys):
    with new_folder(tmp_path / "out"):
        assert convert(source, tmp_path / "out") == 1
    assert "another process is writing" in capsys.readouterr().err


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError("No space left on device")])
def test_an_interrupted_run_leaves_the_old_folder(source, tmp_path, monkeypatch, error):
    def save_one(tensors, file, metadata):
        assert [path.name for path in (tmp_path / "out").iterdir()] == ["old"]
        if any(file.parent.glob(".0")):  # the first shard
            raise error
        save(tensors, file, metadata)

    save = safetensors.torch.save_file
    monkeypatch.setattr(safetensors.torch, "save_file", save_one)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/old").touch()
    assert convert(source, tmp_path / "out", "--overwrite", "--shard-size=0.05") in (1, 130)
    assert sorted(path.name for path in tmp_path.glob("**/*")) == ["old", "out"]


def test_memory_does_not_grow_with_the_model(tmp_path):
    q, scales = torch.ones(1024, 2048).to(torch.float8_e4m3fn), torch.ones(1)
    tensors = {
        f"{at}.{key}": tensor.clone()
        for at in range(60)
        for key, tensor in {"weight": q, "weight_scale": scales}.items()
    }
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    program = """
import re, sys, safetensors.torch, tqdm
from fusedops._cli.main import main
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
main(["convert", *sys.argv[1:], "--shard-size=10"])
print(peak() - before)
"""
    kilobytes = int(run_python(program, tmp_path, tmp_path / "out").split()[-1])
    assert kilobytes < 50_000  # the file has 126 MB, and the result 252
