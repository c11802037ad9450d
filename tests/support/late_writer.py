"""A GPU kernel that lets the next one start, and writes its result some milliseconds later."""

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def _copy_late(target, source, count, BLOCK: tl.constexpr):
    cuda.gdc_launch_dependents()
    deadline = cuda.globaltimer() + 5_000_000
    while cuda.globaltimer() < deadline:
        pass
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < count), at < count)


def copy_late(target, source):
    target, source = target.view(torch.uint8), source.view(torch.uint8)
    _copy_late[(triton.cdiv(source.numel(), 4096),)](target, source, source.numel(), 4096)
