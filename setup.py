"""Builds csrc/ and precompiles triton_kernels/ with ninja. Metadata is in pyproject.toml.

FUSEDOPS_ARCHITECTURES=90 limits the precompiled kernels to those GPUs, and "native" to this
machine's. Empty leaves them all out.
FUSEDOPS_BUILD_DIR keeps a second build apart. CXX, CXXFLAGS and LDFLAGS work as usual.
"""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import ninja
from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

Writer: Any = ninja.Writer  # its type stubs do not match its code

ROOT = Path(__file__).resolve().parent
COMPILER = os.environ.get("CXX", "c++")
COMPILE_FLAGS = [
    *("-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wno-psabi"),
    "-fno-plt",  # a call asks torch dozens of small questions
    "-ffp-contract=off",  # a fused multiply-add would change the bits
    *("-fno-math-errno", "-fno-trapping-math"),  # lets floor and fma vectorize; values are the same
    "-DTORCH_TARGET_VERSION=0x020B000000000000",  # only what torch 2.11 has
]
INSTRUCTION_SETS = {
    "portable": "",
    "avx2": "-mavx2 -mfma -mf16c",
    "avx512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mprefer-vector-width=512 "
    "-Wno-uninitialized -Wno-maybe-uninitialized",  # g++ 12 finds these in its own intrinsics
}
# A product promises no exact bits, so it may fuse a multiplication with an addition.
SIMD_TABLES = {"kernels": "", "encoders": "", "products": "-ffp-contract=fast"}


def package_folder(name: str) -> Path:
    """Where a build dependency is installed, without importing it."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise SystemExit(f"Building fusedops needs {name}: pip install {name}")
    return Path(spec.origin).parent


def add_library(writer: Writer, folder: Path) -> None:
    subprocess.run(
        [sys.executable, "-m", "triton_kernels.facts.headers", folder], check=True, cwd=ROOT
    )
    torch = package_folder("torch")
    includes = ["-I", str(ROOT / "csrc"), "-I", str(folder), "-isystem", str(torch / "include")]
    flags = f"{shlex.join(COMPILE_FLAGS + includes)} {os.environ.get('CXXFLAGS', '')}"
    command = f"{COMPILER} {ninja.escape(flags)} $extra -MMD -MF $out.d -c $in -o $out"
    writer.rule("compile", command, description="$out", depfile="$out.d", deps="gcc")
    # libtorch_cpu.so needs no search path: `import torch` has loaded it.
    libraries = f"-L{shlex.quote(str(torch / 'lib'))} -ltorch_cpu -ldl -pthread"
    libraries += " " + os.environ.get("LDFLAGS", "-s")
    writer.rule("link", f"{COMPILER} -shared $in {ninja.escape(libraries)} -o $out", "$out")

    objects: list[str] = []
    for source in sorted(ROOT.glob("csrc/*/*.cpp")):
        objects += writer.build(f"{source.parent.name}/{source.stem}.o", "compile", str(source))
    machine = subprocess.check_output([*shlex.split(COMPILER), "-dumpmachine"], text=True)
    for name, extra in INSTRUCTION_SETS.items():
        if name == "portable" or machine.startswith("x86_64"):
            for table, table_flags in SIMD_TABLES.items():
                variables = {"extra": f"-DFUSEDOPS_ISA={name} {extra} {table_flags}"}
                source, target = ROOT / f"csrc/cpu/simd/{table}.cpp", f"simd/{name}-{table}.o"
                objects += writer.build(target, "compile", str(source), variables=variables)
    writer.build("built/libfusedops.so", "link", objects)


def add_kernels(writer: Writer, folder: Path) -> None:
    arguments = [sys.executable, "-m", "triton_kernels.precompile", str(folder / "built/kernels")]
    arguments += ["--cache", str(ROOT / "build/images")]
    architectures = os.environ.get("FUSEDOPS_ARCHITECTURES")
    if architectures is not None:
        arguments += ["--architectures", *architectures.replace(",", " ").split()]
    if architectures not in ("", "native"):
        package_folder("triton")
    command = f"cd {shlex.quote(str(ROOT))} && {shlex.join(arguments)}"
    writer.rule("precompile", f"({ninja.escape(command)}) && touch $out", "Triton kernels")
    sources = [str(path) for path in sorted(ROOT.glob("triton_kernels/**/*.*"))]
    sources = [path for path in sources if path.endswith((".py", ".json"))]
    writer.build("kernels.stamp", "precompile", sources)


class BuildWithNinja(build_ext):
    def run(self) -> None:
        folder = ROOT / os.environ.get("FUSEDOPS_BUILD_DIR", "build/ninja")
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "build.ninja", "w") as file:
            writer = Writer(file)
            add_library(writer, folder)
            add_kernels(writer, folder)
        subprocess.run([os.path.join(ninja.BIN_DIR, "ninja"), "-C", folder], check=True)
        target = (ROOT if self.inplace else Path(self.build_lib)) / "fusedops/_built"
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(folder / "built", target)

    def get_outputs(self) -> list[str]:
        return list(self.get_output_mapping())

    def get_output_mapping(self) -> dict[str, str]:
        built = [path.relative_to(ROOT) for path in ROOT.glob("fusedops/_built/**/*")]
        return {os.path.join(self.build_lib, path): str(path) for path in built if path.is_file()}


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("fusedops._built.libfusedops", sources=[])],
    cmdclass={"build_ext": BuildWithNinja, "bdist_wheel": WheelForEveryPython},
)
