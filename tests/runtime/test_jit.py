"""Compiling and caching, which need no GPU."""

import signal

import pytest
from backends import output_of, run_python, start_python

from fusedops._runtime import disk_cache

VARIANT = "runs-x=int16-out=float16-lanes=8"
REQUEST = """
    import hashlib, sys, torch, fusedops
    answer = bytes(torch.ops._fusedops.compile(sys.argv[1], int(sys.argv[2])).tolist())
    print(answer.split()[0].decode(), hashlib.sha256(answer).hexdigest(), "triton" in sys.modules)
"""


def request(cache, architecture=89, **environment):
    return start_python(REQUEST, VARIANT, architecture, FUSEDOPS_CACHE_DIR=cache, **environment)


def test_the_cache_is_shared_by_processes_and_heals(tmp_path):
    first, second = map(output_of, [request(tmp_path), request(tmp_path)])
    assert first.startswith("fusedops ")
    image = first.split()[1]
    assert second.split()[1] == image
    assert output_of(request(tmp_path)) == f"fusedops {image} False"

    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert output_of(request(tmp_path)) == f"fusedops {image} True"
    assert disk_cache.read(entry) is not None


@pytest.mark.parametrize("victim", ["jit._compile", "Path.replace"])
def test_a_killed_process_leaves_the_cache_usable(tmp_path, victim):
    """While it compiles, and between writing an entry and renaming it."""
    code = f"""
        import os, signal, sys
        from pathlib import Path
        from fusedops._runtime import jit
        jit._compile = lambda *_: b"from the killed process"
        {victim} = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        jit.image_of(sys.argv[1], 89)
    """
    assert start_python(code, VARIANT, FUSEDOPS_CACHE_DIR=tmp_path).wait(120) == -signal.SIGKILL
    assert output_of(request(tmp_path)).startswith("fusedops ")


def test_compiles_with_nowhere_to_cache():
    nowhere = "/dev/null/x"
    assert output_of(request(nowhere, HOME=nowhere, TRITON_CACHE_DIR=nowhere)).startswith(
        "fusedops "
    )


@pytest.mark.parametrize(
    "fields",
    [
        "decoder=Q4_K-x=float32",
        "decoder=awq-x=float16",
        "decoder=awq-x=float16-threads=4-aligned=0",
    ],
)
def test_the_product_for_a_t4s_experts_compiles(tmp_path, fields):
    """The wheel has no variant of it, so no build would show a fault."""
    answer = run_python(REQUEST, f"linearscalar-{fields}", 75, FUSEDOPS_CACHE_DIR=tmp_path)
    assert answer.startswith("fusedops ")


def test_a_missing_triton_is_reported_not_raised(tmp_path):
    code = """
        import sys, torch, fusedops
        sys.modules["triton"] = None
        print(bytes(torch.ops._fusedops.compile(sys.argv[1], 90).tolist()).decode())
    """
    printed = run_python(code, VARIANT, FUSEDOPS_CACHE_DIR=tmp_path)
    assert printed.startswith("error: Triton 3.6 or later cannot be imported")


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:40], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss(tmp_path, damage):
    entry = tmp_path / "entry"
    disk_cache.write(entry, b"kernel" * 10)
    assert disk_cache.read(entry) == b"kernel" * 10
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.read(entry) is None


def test_a_changed_tile_is_not_served_stale(tmp_path):
    code = """
        import sys
        from fusedops._runtime import jit
        from fusedops._triton_kernels import tiles
        from fusedops._triton_kernels.facts import variants
        for warps in (2, 4):
            tiles.winners[tiles.tuning_key(variants.parse(sys.argv[1]))] = tiles.Tile(warps, 1)
            print(jit.image_of(sys.argv[1], 90).split()[2].decode())
    """
    assert run_python(code, VARIANT, FUSEDOPS_CACHE_DIR=tmp_path).split() == ["64", "128"]


@pytest.mark.parametrize("architecture", [75, 90])
def test_vector_kernels_move_16_bytes_and_fuse_no_arithmetic(architecture):
    code = """
        import re, sys
        from fusedops._triton_kernels import compiler, signatures, tiles
        from fusedops._triton_kernels.facts import variants
        for name in sys.argv[2:]:
            variant = variants.parse(name)
            tile = tiles.tile_of(variant)
            signature = signatures.signature_of(variant, tile, int(sys.argv[1]))
            ptx = compiler.compile_kernel(signature, tile, int(sys.argv[1])).asm["ptx"]
            assert set(re.findall(r"st\\.global\\S*", ptx)) == {"st.global.v4.b32"}, name
            assert not re.search(r"\\bfma\\.|\\.ftz\\.", ptx), name
            print(name)
    """
    names = [
        "runs-x=int8-out=bfloat16-lanes=8",
        "columns-x=float8_e4m3fn-out=float16-lanes=8",
        "paired-x=float16-scale=float16-lanes=8",
        "chain-x=uint16-out=uint16-lanes=8-values=int32",
    ]
    assert run_python(code, architecture, *names).split() == names
