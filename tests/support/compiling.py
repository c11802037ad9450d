"""Compiling a function, and seeing what Inductor made of it."""

import re
from typing import Any, NamedTuple

import torch
from torch._inductor.utils import run_and_get_code


class Compiled(NamedTuple):
    result: Any
    generated: int  # kernels that Inductor wrote
    prebuilt: list[str]  # calls of our own kernels


def compile_and_run(function, *args, **settings):
    """With fullgraph, a graph break is an error."""
    torch.compiler.reset()
    result, sources = run_and_get_code(torch.compile(function, fullgraph=True, **settings), *args)
    code = "\n".join(re.sub(r"#.*", "", source) for source in sources)
    generated = len(re.findall(r"= async_compile\.(?:triton|cpp_pybinding)\(", code))
    return Compiled(result, generated, re.findall(r"= torch\.ops\.fusedops\.(\w+)\.", code))
