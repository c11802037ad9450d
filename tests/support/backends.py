"""Every way a call can be served, behind one interface that checks which way it went."""

import contextlib
import importlib
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from importlib.metadata import version

import oracle
import pytest
import torch
from torch.torch_version import TorchVersion

import fusedops
from fusedops._runtime import native, paths

HAS_GPU = torch.cuda.is_available()
DEVICES = ["cpu", "cuda"] if HAS_GPU else ["cpu"]
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")
needs_tested_transformers = pytest.mark.skipif(
    TorchVersion(version("transformers")) < "5.27", reason="an older transformers lacks this"
)


def move(value, device):
    """To a device, with the same strides and offset, which `Tensor.to` would not keep."""
    if not isinstance(value, torch.Tensor) or value.device.type == device:
        return value
    storage = value.new_empty(0, dtype=torch.uint8).set_(value.untyped_storage()).to(device)
    moved = torch.empty(0, dtype=value.dtype, device=device)
    return moved.set_(
        storage.untyped_storage(), value.storage_offset(), value.shape, value.stride()
    )


@dataclass(frozen=True)
class Backend:
    device: str
    path: str

    def __str__(self):
        return f"{self.device}-{self.path}"

    @property
    def runs_triton(self):
        return self.path in ("auto", "interpreter")

    @contextlib.contextmanager
    def forced(self):
        with fusedops.force_path("auto" if self.path == "interpreter" else self.path):
            if self.path == "interpreter":
                importlib.import_module("interpreter")
                native.library.fusedops_force_path(b"interpreter")
            yield

    def explain(self, name, *args, **kwargs):
        args = [move(value, self.device) for value in args]
        with self.forced():
            ran = fusedops.explain(name, *args, **kwargs)
        allowed = {"precompiled", "jit"} if self.path == "auto" else {self.path}
        assert {path for path, _ in ran.kernels} <= allowed
        results = ran.result if isinstance(ran.result, list | tuple) else [ran.result]
        assert bool(ran.kernels) == any(result.numel() for result in results)
        assert all(result.device.type == self.device for result in results)
        return ran

    def fuse(self, function, *args):
        ran = self.explain(fusedops.fuse(function), *args)
        assert len(ran.kernels) <= 1
        return ran.result

    def run(self, name, *args):
        return self.explain(name, *args).result

    def check(self, name, *args):
        """Compare a call with the oracle, bit for bit."""
        ran = self.explain(name, *args)
        if name == "cast_floordiv":
            oracle.assert_same_bits(ran.result, *oracle.cast_floordiv_where_specified(*args))
        else:
            oracle.assert_same_bits(ran.result, getattr(oracle, name)(*args))
        return ran


_CPU_PATHS = ["avx512", "avx2", "portable"]
CPU_KERNELS = [
    Backend("cpu", path) for path in _CPU_PATHS[_CPU_PATHS.index(paths.best_cpu_path()) :]
]
BACKENDS = [
    *CPU_KERNELS,
    *(Backend(device, "reference") for device in DEVICES),
    Backend("cuda", "auto") if HAS_GPU else Backend("cpu", "interpreter"),
]
TRITON = BACKENDS[-1]


def start_python(code, *arguments, **environment):
    """A fresh interpreter, started where no source tree can shadow the installed package."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", **environment}
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={key: str(value) for key, value in environment.items()},
        cwd=os.path.dirname(__file__),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return output.strip()


def errors_of(process):
    _, errors = process.communicate(timeout=120)
    assert process.returncode != 0
    return errors


def run_python(code, *arguments, **environment):
    return output_of(start_python(code, *arguments, **environment))


@contextlib.contextmanager
def cpu_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
