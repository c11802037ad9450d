"""Compile one variant, with no GPU, into the image that csrc/cuda/kernel_table.cpp reads."""

from __future__ import annotations

import dataclasses
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .facts.kernels.row import Tile
from .signatures import Signature


class Compiled(NamedTuple):
    metadata: dict[str, Any]
    asm: dict[str, Any]  # by stage, such as "ptx" and "cubin"


_INTERNALS_MOVED = (ImportError, AttributeError, KeyError, TypeError)
_WAIT, _MARK = "griddepcontrol.wait;", "/* await inputs */"


def _settings(tile: Tile) -> dict[str, Any]:
    return {
        "num_warps": tile.warps,
        "num_stages": 1,
        "maxnreg": tile.registers or None,
        "sanitize_overflow": False,  # its checks take time to build, and are then dropped
        "enable_fp_fusion": False,  # an FMA rounds once where the numerics round twice
        "enable_reflect_ftz": False,  # or libdevice would flush subnormals
    }


def _with_wait(ptx: str) -> str:
    """Makes a kernel wait for the one before it, so that the driver may start it early.

    It waits at its start, or where it calls `ptx.await_inputs`. Only then does it let the next one
    start early too. So a kernel that may write a weight must not call that.
    """
    if _MARK in ptx:
        return ptx.replace(_MARK, f"{_WAIT} griddepcontrol.launch_dependents;")
    body = ptx.index("{", ptx.index(".entry")) + 1
    return f"{ptx[:body]}\n\t{_WAIT}{ptx[body:]}"


def _run_stages(
    source: ASTSource, target: GPUTarget, settings: dict[str, Any], last: str
) -> Compiled:
    """`triton.compile` without its cache, whose key hashes all of Triton: half of a first call."""
    from triton._C.libtriton import ir
    from triton.compiler import make_backend

    backend, context = make_backend(target), ir.context()
    options = backend.parse_options(settings)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    ir.load_dialects(context)
    backend.load_dialects(context)
    generators = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, generators, backend.get_module_map(), context)
    compiled = Compiled({"target": target, **vars(options)}, {})
    for name, stage in stages.items():
        module = stage(module, compiled.metadata)
        if name == "ptx" and target.arch >= 90:
            module = _with_wait(module)
        if isinstance(module, str | bytes):
            compiled.asm[name] = module
        if name == last:
            break
    return compiled


def _constant(value: Any) -> tl.constexpr:
    """Triton takes the fields of a constant for constants only if they say so."""
    if dataclasses.is_dataclass(value):
        value = type(value)(**{name: tl.constexpr(field) for name, field in vars(value).items()})  # type: ignore[misc]
    return tl.constexpr(value)


def compile_kernel(
    signature: Signature, tile: Tile, architecture: int, last_stage: str = "cubin"
) -> Compiled:
    names = signature.function.arg_names
    if (taken := [name for name in names if name not in signature.constants]) != [*signature.types]:
        raise TypeError(f"{signature.function} takes {taken}, but is given {[*signature.types]}")
    source = ASTSource(
        signature.function,
        {name: signature.types.get(name, "constexpr") for name in names},
        {name: _constant(value) for name, value in signature.constants.items()},
        {
            (names.index(name),): [["tt.divisibility", alignment]]
            for name, alignment in signature.vector_pointers.items()
        },
    )
    options = _settings(tile)
    target = GPUTarget("cuda", architecture, 32)
    try:
        return _run_stages(source, target, options, last_stage)
    except _INTERNALS_MOVED:
        kernel = triton.compile(source, target=target, options=options)
        return Compiled(kernel.metadata._asdict(), kernel.asm)


def reassemble(kernel: Compiled, architecture: int, ptxas: str) -> Compiled:
    """The same PTX for a newer GPU, in a sixth of the time.

    Triton would build "sm_100a", which runs on that chip alone. Plain sm_100 also serves sm_103.
    """
    ptx = re.sub(r"(\.target sm_\d+)a", r"\1", kernel.asm["ptx"])
    if architecture >= 90 and _WAIT not in ptx:
        ptx = _with_wait(re.sub(r"\.target sm_\d+", ".target sm_90", ptx))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        flags = ["--fmad=false", f"--gpu-name=sm_{architecture}", "-o", "kernel.cubin"]
        subprocess.run([ptxas, *flags, "kernel.ptx"], cwd=folder, check=True)
        cubin = Path(folder, "kernel.cubin").read_bytes()
    return Compiled(kernel.metadata, {"ptx": ptx, "cubin": cubin})


def _parameter_widths(ptx: str) -> str:
    """One digit per parameter, its size in bytes. Triton appends scratch pointers of its own."""
    declaration = ptx[ptx.index(".entry") :].partition(")")[0]
    return "".join(str(int(bits) // 8) for bits in re.findall(r"\.param \.\D(\d+)", declaration))


def pack_image(
    signature: Signature,
    tile: Tile,
    entry: str,
    shared: int,
    waits: bool,
    widths: str,
    cubin: bytes,
) -> bytes:
    """A line of text that says how to launch the kernel, then its binary."""
    fields = (
        "fusedops",
        entry,
        32 * tile.warps,
        shared,
        signature.elements,
        tile.repeats,
        int(waits),
        widths,
        len(cubin),
    )
    return " ".join(map(str, fields)).encode() + b"\n" + cubin


def compile_image(signature: Signature, tile: Tile, architecture: int) -> bytes:
    return image_of(compile_kernel(signature, tile, architecture), signature, tile)


def image_of(kernel: Compiled, signature: Signature, tile: Tile) -> bytes:
    built = kernel.metadata
    if (
        built["num_warps"] != tile.warps
        or built["global_scratch_size"]
        or built["profile_scratch_size"]
    ):
        raise RuntimeError("Triton built a kernel that needs scratch memory or extra warps")
    ptx, cubin = kernel.asm["ptx"], kernel.asm["cubin"]
    widths = _parameter_widths(ptx)
    laid_out = getattr(signature.constants.get("FORM"), "shared_bytes", 0)
    if laid_out and built["shared"]:
        raise RuntimeError("Triton moves data between the threads of a kernel that must not")
    return pack_image(
        signature, tile, built["name"], laid_out or built["shared"], _WAIT in ptx, widths, cubin
    )
