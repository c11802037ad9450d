"""What `fusedops convert` does to folders. test_from_pretrained.py checks its values."""

import json

import pytest
import safetensors.torch
import torch
import written
from backends import run_python

from fusedops._cli.main import main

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
    names = sorted(own.name for own in tmp_path.glob("new/**/*"))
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


def test_it_overwrites_only_when_told_and_never_its_source(source, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/old.safetensors").touch()
    for arguments, message in [
        ([tmp_path / "out"], "pass --overwrite"),
        ([tmp_path / "out/old.safetensors", "--overwrite"], "is a file"),
        ([tmp_path, "--overwrite"], "has folders in it"),
        ([source, "--overwrite"], "would go with it"),
        ([source.parent, "--overwrite"], "would go with it"),
    ]:
        assert convert(source, *arguments) == 1
        assert message in capsys.readouterr().err
    assert (tmp_path / "out/old.safetensors").exists()
    assert convert(source, tmp_path / "out", "--overwrite") == 0
    assert not (tmp_path / "out/old.safetensors").exists()


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError("No space left on device")])
def test_an_interrupted_run_leaves_the_old_folder(source, tmp_path, monkeypatch, error):
    def save_one(tensors, file, metadata):
        assert [own.name for own in (tmp_path / "out").iterdir()] == ["old"]
        if "00002-of" in file.name:
            raise error
        save(tensors, file, metadata)

    save = safetensors.torch.save_file
    monkeypatch.setattr(safetensors.torch, "save_file", save_one)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/old").touch()
    assert convert(source, tmp_path / "out", "--overwrite", "--shard-size=0.05") in (1, 130)
    assert sorted(own.name for own in tmp_path.glob("**/*")) == ["old", "out"]


def test_memory_does_not_grow_with_the_model(tmp_path):
    q, scales = torch.ones(1024, 2048).to(torch.float8_e4m3fn), torch.ones(1)
    tensors = {
        f"{at}.{key}": own.clone()
        for at in range(60)
        for key, own in {"weight": q, "weight_scale": scales}.items()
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
