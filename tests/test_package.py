"""The installed package: importing it, its binary, its commands and its example."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from backends import HAS_GPU, errors_of, output_of, run_python, start_python
from safetensors.torch import save_file

import fusedops
from fusedops._cli import main as cli
from fusedops._cli import workloads
from fusedops._runtime import native, paths
from fusedops._triton_kernels.facts import variants
from fusedops._triton_kernels.facts.kernels.generation import Attend
from fusedops._triton_kernels.facts.kernels.products import (
    Arrange,
    Linear,
    LinearBatch,
    LinearSingle,
    Total,
)

ROOT = Path(__file__).parent.parent
KERNEL_FOLDERS = sorted(native.KERNEL_FOLDER.glob("sm_*"))  # none, in a build without a GPU
BEST_PATH = "precompiled" if HAS_GPU else paths.best_cpu_path()


def test_importing_loads_nothing_heavy():
    code = """
        import sys, torch
        before = set(sys.modules)
        import fusedops
        fusedops.scale_mul(torch.ones(4), 2.0)
        added = {name.split(".")[0] for name in set(sys.modules) - before}
        print(sorted(added - sys.stdlib_module_names), torch.cuda.is_initialized())
    """
    assert run_python(code) == "['fusedops'] False"


def test_an_old_torch_gets_a_message():
    process = start_python("import torch; torch.__version__ = '2.10.0+cpu'; import fusedops")
    assert "needs torch 2.11 or later, but found 2.10.0" in errors_of(process)


def test_an_unbuilt_tree_says_what_to_do(tmp_path):
    shutil.copytree(
        ROOT / "fusedops", tmp_path / "fusedops", ignore=shutil.ignore_patterns("_built")
    )
    process = start_python("import fusedops", PYTHONPATH=tmp_path)
    assert "not built. Run `pip install -e .`" in errors_of(process)


def test_the_binary_needs_only_the_stable_abi():
    listing = subprocess.check_output(
        ["readelf", "-dW", "--dyn-syms", native.library._name], text=True
    )
    libraries = re.findall(r"Shared library: \[(.*)\]", listing)
    assert [name for name in libraries if re.search("torch|c10|cu|python", name)] == [
        "libtorch_cpu.so"
    ]
    # Symbols of the C and C++ run times carry a version; torch's do not.
    unversioned = re.findall(r"GLOBAL +DEFAULT +UND ([^@\s]+)$", listing, re.MULTILINE)
    assert unversioned
    assert [name for name in unversioned if not re.match("(aoti_)?torch_", name)] == []


def variants_for(folder):
    """Products and attention need sm_80, and those of a batch sm_90."""
    lacking = [] if folder.name == "sm_90" else [LinearBatch, Arrange, Total]
    lacking += [Linear, LinearSingle, Attend] * (folder.name == "sm_75")
    return [variant for variant in variants.PRECOMPILED if type(variant) not in lacking]


@pytest.mark.parametrize("folder", KERNEL_FOLDERS, ids=lambda folder: folder.name)
def test_every_listed_variant_ships(folder):
    assert {path.name for path in folder.iterdir()} == set(
        map(variants.name_of, variants_for(folder))
    )


def test_explain_takes_any_form_of_an_op():
    x, op = torch.ones(4), torch.ops.fusedops.scale_mul
    for form in ("scale_mul", fusedops.scale_mul, op, op.default):
        assert (
            str(fusedops.explain(form, x, 2.0))
            == f"{paths.best_cpu_path()}: affine-float32-float32"
        )
    assert fusedops.explain(op, x[:0], 2.0).path == "none"
    with pytest.raises(ValueError, match="'scale', but fusedops has no such op"):
        fusedops.explain("scale", x, 2.0)


def test_forcing_a_path():
    x = torch.ones(4)
    with fusedops.force_path("portable"):
        for path in ["precompiled", "jit"] + ["avx512"] * (paths.best_cpu_path() != "avx512"):
            with fusedops.force_path(path), pytest.raises(RuntimeError, match=f"forced to {path}"):
                fusedops.scale_mul(x, 2.0)
        assert fusedops.explain("scale_mul", x, 2.0).path == "portable"
    assert fusedops.explain("scale_mul", x, 2.0).path == paths.best_cpu_path()
    with pytest.raises(ValueError, match="path is 'fast', but must be one of auto"):
        fusedops.force_path("fast")


def test_forcing_a_path_from_the_environment():
    code = "import torch, fusedops; print(fusedops.explain('scale_mul', torch.ones(1), 2.0).path)"
    assert run_python(code, FUSEDOPS_PATH="reference") == "reference"
    assert "FUSEDOPS_PATH: path is 'fast'" in errors_of(start_python(code, FUSEDOPS_PATH="fast"))


def test_info(capsys):
    assert cli.main(["info", "--kernels"]) == 0
    printed = capsys.readouterr().out
    for fact in (fusedops.__version__, torch.__version__, paths.best_cpu_path()):
        assert fact in printed
    assert ("precompiled  none" in printed) == (not KERNEL_FOLDERS)
    for folder in KERNEL_FOLDERS:
        assert f"{folder.name} ({len(variants_for(folder))})" in printed
        assert variants.name_of(variants.PRECOMPILED[0]) in printed


@pytest.mark.parametrize(
    "command", [[Path(sys.executable).with_name("fusedops")], [sys.executable, "-m", "fusedops"]]
)
def test_the_command_fails_in_one_line(command, tmp_path):
    def run(arguments, stdout=None, **environment):
        settings = {"env": os.environ | environment, "cwd": tmp_path, "text": True}
        done = subprocess.run(
            [*command, *arguments], stdout=stdout, stderr=subprocess.PIPE, **settings
        )
        assert done.returncode == 1
        (line,) = done.stderr.splitlines()
        return line

    assert run(["info"], FUSEDOPS_PATH="fast").startswith("fusedops: FUSEDOPS_PATH: path is 'fast'")
    assert "forced to jit" in run(["demo", "--device=cpu"], FUSEDOPS_PATH="jit")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        assert (
            run(["info", "--kernels"], closed) == "fusedops: the output was closed before its end"
        )


def test_demo_checks_each_workload(capsys, monkeypatch):
    real = workloads.scale

    def wrong(shape, device):
        work = real(shape, device)
        return workloads.Workload(work.op, work.args, lambda x, factor: x * 3.0001)

    monkeypatch.setattr(workloads, "scale", wrong)
    assert cli.main(["demo"]) == 1
    _, *tables = capsys.readouterr().out.split("\n\n")
    verdicts, products = (
        [line.split()[-2:] for line in table.splitlines()[1:]] for table in tables
    )
    assert products == [["close", BEST_PATH]] * 5
    expected = ["identical"] * 4 + ["DIFFER"] * 2 + ["identical"] * 2
    fused = [["identical", "jit" if HAS_GPU else BEST_PATH]] * 2
    assert verdicts == [[verdict, BEST_PATH] for verdict in expected] + fused


def test_the_example_on_a_local_file(tmp_path):
    def example(file):
        script = ROOT / "examples/dequantize_weights.py"
        return start_python(f"import runpy; runpy.run_path('{script}', run_name='__main__')", file)

    tensors = {"a": torch.randn(48, 100), "b": torch.zeros(8, 8).bfloat16(), "bias": torch.randn(8)}
    save_file(tensors, tmp_path / "model.safetensors")
    printed = output_of(example(tmp_path / "model.safetensors"))
    assert "bit for bit: 2 of 2" in printed
    assert BEST_PATH in printed
    assert "cannot read" in errors_of(example(tmp_path / "absent.safetensors"))


def test_the_notice_of_the_codebooks_is_installed():
    notice = importlib.metadata.distribution("fusedops").read_text("licenses/NOTICE")
    assert "Copyright (c) 2023 Georgi Gerganov" in notice
