"""What `quantize` refuses; `compare`, `inspect` and `serve`."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import gguf_files
import numpy as np
import pytest
import torch
import transformers
import written
from commands import fusedops_command, quantize

from fusedops.integrations import enable

pytestmark = pytest.mark.xdist_group("hosts")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, llama):
    root = tmp_path_factory.mktemp("inputs")
    shutil.copy(llama, root)
    for architecture in ("llama", "mixtral", "gpt_oss", "falcon"):
        written.model_of(architecture).save_pretrained(root / architecture)
    (root / "latin1.txt").write_bytes("été".encode("latin-1"))
    (root / "taken.gguf").write_text("notes")
    gguf_files.changed(root, "qwen3", tensors={"blk.0.ffn_up.weight": np.full((64, 32), np.nan)})
    return root


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize llama out.gguf --format Q4_0", "convert_hf_to_gguf.py"),
        ("quantize llama out --format Q4_K_M", "need OUT.gguf"),
        ("quantize model.gguf out.gguf --format nf4", "need a folder"),
        ("quantize model.gguf out.gguf", "--format must be"),
        ("quantize model.gguf model.gguf --format Q4_0 --overwrite", "model.gguf"),
        ("quantize model.gguf taken.gguf --format Q4_0", "--overwrite"),
        ("quantize llama mixtral --format int4", "--overwrite"),
        ("quantize falcon out --format fp8", "has no layers that"),
        ("quantize mixtral out --format nf4", "use int4"),
        ("quantize gpt_oss out --format int4", "write OUT.gguf"),
        ("quantize llama out --format fp8 --calibration latin1.txt", "are for int4"),
        ("quantize llama out --format int4 --calibration latin1.txt", "latin1.txt: it is not UTF"),
        ("quantize model.gguf out.gguf --format Q4_0 --imatrix latin1.txt", "no imatrix file"),
        ("quantize model.gguf out.gguf --format Q4_0 --imatrix model.gguf", "no imatrix file"),
        ("quantize model.gguf out.gguf --adapter llama", "adapter_config.json"),
        ("quantize qwen3.gguf out.gguf --format Q4_0", "blk.0.ffn_up.weight"),
        ("quantize qwen3.gguf out --format int8", "not finite"),
        ("quantize nobody/nothing out --format int8", "nor could the Hub"),
        ("convert model.gguf out.gguf", "fusedops quantize"),
    ],
)
def test_what_is_refused_leaves_nothing(inputs, monkeypatch, capsys, command, message):
    monkeypatch.chdir(inputs)
    before = {path: path.stat().st_size for path in inputs.rglob("*")}
    assert fusedops_command(*command.split()) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert {path: path.stat().st_size for path in inputs.rglob("*")} == before


def test_a_gguf_file_is_replaced_on_request(llama, tmp_path):
    size = quantize(llama, tmp_path / "out.gguf", "--format=Q8_0").stat().st_size
    out = quantize(llama, tmp_path / "out.gguf", "--format=Q4_0", "--overwrite")
    assert out.stat().st_size < size and [*tmp_path.iterdir()] == [out]


def test_compare(llama, text, tmp_path, capsys):
    other = quantize(llama, tmp_path / "other.gguf", "--format=Q4_0")
    capsys.readouterr()
    assert fusedops_command("compare", llama, other, "--text", text, "--tokens=200") == 0
    count, divergence, same, perplexities = (
        line[17:] for line in capsys.readouterr().out.splitlines()
    )
    with enable("transformers"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, gguf_file=other.name)
    ids = tokenizer(text.read_text(), return_tensors="pt").input_ids[:, :200]
    with torch.no_grad():
        results = [gguf_files.load(file, packed=False)(ids, labels=ids) for file in (llama, other)]
    p, q = (torch.distributions.Categorical(logits=each.logits[0, :-1]) for each in results)
    assert count == "199"
    expected = torch.distributions.kl_divergence(p, q).mean().item()
    assert float(divergence) == pytest.approx(expected, rel=0.05)
    assert float(same[:-1]) == pytest.approx((p.mode == q.mode).sum().item() / 1.99, abs=3)
    expected = [float(each.loss.exp()) for each in results]
    assert [*map(float, perplexities.split("->"))] == pytest.approx(expected, rel=0.01)


def test_inspect_takes_a_name_on_the_hub(llama, tmp_path, monkeypatch, capsys):
    repository = tmp_path / "models--someone--model"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    quantize(llama, snapshot / "small.gguf", "--format=Q4_K_M")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert fusedops_command("inspect", "someone/model:small.gguf", "--layers") == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert any("llama" in " ".join(line) for line in lines[1:3])
    assert any(line[:1] == ["blk.1.ffn_down.weight"] and "Q6_K" in line for line in lines)


TEMPLATE = "{% for message in messages %}{{ message.content }};{% endfor %}"
# Says how each answer was made, from whichever process runs the model.
WATCHER = """
import os, sys
import fusedops, transformers
from fusedops._cli.main import main

generate = transformers.GenerationMixin.generate

def watched(model, *args, **options):
    ran = fusedops.explain(generate, model, *args, **options)
    with open(os.environ["NOTES"], "a") as notes:
        print(ran, file=notes)
    return ran.result

transformers.GenerationMixin.generate = watched
if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
"""


def test_serve(llama, tmp_path):
    openai = pytest.importorskip("openai")
    pytest.importorskip("transformers.cli.serving.model_manager")
    assert fusedops_command("convert", llama, tmp_path / "dense", "--dtype=float32") == 0
    (tmp_path / "dense/chat_template.jinja").write_text(TEMPLATE)
    folder = quantize(tmp_path / "dense", tmp_path / "packed", "--format=int8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with enable("transformers", packed=True):
        ids = tokenizer("hello;", return_tensors="pt").input_ids
        expected = tokenizer.decode(written.load(folder).generate(ids, max_new_tokens=9)[0, 6:])

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "watcher.py").write_text(WATCHER)
    command = [sys.executable, "watcher.py", "serve", str(folder), f"--port={port}"]
    environment = os.environ | {"NOTES": str(tmp_path / "notes")}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            with socket.socket() as probe:  # another address of this machine
                probe.bind(("127.0.0.2", port))
            chat = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none").chat
            request = {"model": str(folder), "max_tokens": 9, "temperature": 0}
            request["messages"] = [{"role": "user", "content": "hello"}]
            assert chat.completions.create(**request).choices[0].message.content == expected
            chunks = [*chat.completions.create(**request, stream=True)]
            pieces = [chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices]
            assert "".join(pieces) == expected and len(pieces) > 3
        finally:
            server.send_signal(signal.SIGTERM)
    assert (tmp_path / "notes").read_text().splitlines() == ["8 steps replayed"] * 2
