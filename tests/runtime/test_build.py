"""What the build derives from the facts, and what makes it compile a kernel again."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from backends import run_python

from fusedops._triton_kernels.precompile import binaries_for, main

ROOT = Path(__file__).parents[2]
KEYS = """
    import hashlib
    from triton_kernels import fingerprint, signatures, tiles
    from triton_kernels.facts import variants
    from triton_kernels.facts.kernels.weights import Decode
    from triton_kernels.facts.kernels.weights import Encode
    from triton_kernels.facts.kernels.elementwise import Paired
    paired = Paired("float16", "float16", 8)
    pack = Encode("int4", "uint16", 32)
    for variant in (Decode("Q4_0"), Decode("Q6_K"), paired, pack):
        signature = signatures.signature_of(variant, tiles.tile_of(variant), 90)
        print(hashlib.sha256(fingerprint.fingerprint(signature, set()).encode()).hexdigest())
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("decode/gguf.py", "GGUF's block types", "\n\nOther words", [False, False, False, False]),
        (
            "decode/gguf.py",
            "half_at(b, b.at.d), 8)",
            "half_at(b, b.at.d), 7)",
            [True, False, False, False],
        ),
        ("facts/formats.py", "low=128, high=64", "high=64, low=128", [False, True, False, False]),
        ("conversions.py", "0x7FC00000", "0x7FC00001", [True, True, True, True]),
        ("encode/steps.py", "0x4B400000", "0x4B400001", [False, False, False, True]),
    ],
)
def test_an_edit_changes_only_the_kernels_that_use_it(tmp_path, file, old, new, changed):
    copy = shutil.copytree(ROOT / "triton_kernels", tmp_path / "triton_kernels")
    settings = {"PYTHONPATH": tmp_path, "PYTHONDONTWRITEBYTECODE": "1"}
    before = run_python(KEYS, **settings).split()
    assert old in (copy / file).read_text()
    (copy / file).write_text((copy / file).read_text().replace(old, new))
    after = run_python(KEYS, **settings).split()
    assert [first != second for first, second in zip(before, after, strict=True)] == changed


@pytest.mark.parametrize(
    ("arguments", "compiles"),
    [
        (".value = 1, .multiplier = 2, .shift = 3", True),
        (".value = 1, .shift = 3, .multiplier = 2", False),
        (".value = 1, .multiplier = 2", False),
    ],
)
def test_a_swapped_or_missing_kernel_argument_does_not_compile(tmp_path, arguments, compiles):
    subprocess.run(
        [sys.executable, "-m", "triton_kernels.facts.headers", tmp_path], cwd=ROOT, check=True
    )
    source = f'#include "cuda/launch.h"\nfusedops::cuda::Divisor divisor{{{arguments}}};'
    command = [
        "c++",
        "-std=c++20",
        "-fsyntax-only",
        f"-I{ROOT}/csrc",
        f"-I{tmp_path}",
        "-xc++",
        "-",
    ]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert (done.returncode == 0) == compiles, done.stderr


def test_a_kernel_must_take_its_arguments_in_their_order():
    code = """
        from fusedops._triton_kernels import compiler, signatures, tiles
        from fusedops._triton_kernels.facts.kernels.elementwise import Settle
        signature = signatures.signature_of(Settle(), tile := tiles.tile_of(Settle()), 90)
        swapped = signature._replace(types=dict(reversed(signature.types.items())))
        try:
            compiler.compile_kernel(swapped, tile, 90)
        except TypeError as error:
            print(error)
    """
    assert "takes ['scales', 'space', 'highest'], but is given" in run_python(code)


def test_the_gpu_back_end_includes_nothing_of_the_cpus():
    assert not [file.name for file in ROOT.glob("csrc/cuda/*") if '"cpu/' in file.read_text()]


def test_an_untested_triton_builds_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "3.10.0")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "out"), "--cache", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"3\.9, but this is 3\.10\.0"):
        main()
    assert not [*tmp_path.iterdir()]
    assert '"triton>=3.6,<3.10"' in (ROOT / "pyproject.toml").read_text()


def test_a_gpu_gets_the_binaries_that_the_loader_opens():
    assert binaries_for(["89", "86", "75", "103", "121", "90"]) == [75, 80, 90, 100, 120]
    for gpu in ("70", "110", "8.6", "sm_90"):
        with pytest.raises(ValueError, match=f"{gpu} is none of"):
            binaries_for([gpu])
