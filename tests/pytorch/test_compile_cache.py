"""Inductor's cache must tell one fusedops from another, and only then."""

import os
import shutil
from pathlib import Path

import pytest
from backends import run_python

import fusedops

PROGRAM = """
    import sys, threading, torch
    from torch._dynamo.utils import counters

    def work():
        if sys.argv[1] == "inductor":
            import fusedops
            graph = lambda q: fusedops.scale_mul(q, 3.0) + 1
        else:  # found by its entry point, with no import
            graph = lambda q: q * 3.0 + 1
        result = torch.compile(graph, backend=sys.argv[1])(torch.tensor([5], dtype=torch.int8))
        print(result.item(), "hit" if counters["inductor"]["fxgraph_cache_hit"] else "miss")

    thread = threading.Thread(target=work)  # Inductor's config is per thread
    thread.start()
    thread.join()
"""


@pytest.mark.parametrize("backend_name", ["inductor", "fusedops"])
@pytest.mark.slow
def test_a_changed_lowering_is_not_served_stale(tmp_path, backend_name):
    package = tmp_path / "site/fusedops"
    shutil.copytree(fusedops.__path__[0], package, ignore=shutil.ignore_patterns("kernels"))

    def run():
        path = os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")]))
        places = {"PYTHONPATH": path, "TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
        return run_python(PROGRAM, backend_name, **places)

    assert run() == "16.0 miss"
    assert run() == "16.0 hit"
    lowerings = Path(package, "_torch/inductor/lowerings.py")
    lowerings.write_text(lowerings.read_text().replace('binary("mul"', 'binary("sub"'))
    assert run() == "3.0 miss"
