"""The rules of a product's numerics as checks, and which weights a GPU multiplies by directly."""

import re

import pytest
import torch
import torch.nn.functional as F
import weights
from backends import HAS_GPU, TRITON, Backend, move
from torch.utils._pytree import tree_map

import fusedops
from fusedops._triton_kernels.facts import variants

HALVES = [torch.bfloat16, torch.float16]
DTYPES = [*HALVES, torch.float32]
# A GPU dequantizes these first.
UNFUSED = {"F32", "F16", "BF16", "int4_g_idx_int64", "mxfp8_e5m2", "fp8_e5m2"}
FUSED = sorted(weights.MAKERS.keys() - UNFUSED)
BATCHED = [name for name in FUSED if "g_idx" not in name]
# With a forced path, a batch of small weights takes the same kernel as one of large weights.
BATCHES = Backend("cuda", "precompiled") if HAS_GPU else TRITON
needs_batches = pytest.mark.skipif(
    HAS_GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90"
)


def make(name, n, k):
    """GPTQ and AWQ get the rows that a GPU's kernel needs."""
    return weights.make(name, -(-n // 32) * 32 if name.startswith(("gptq", "awq")) else n, k)


def on(device, weight):
    return tree_map(
        lambda tensor: move(tensor, device) if tensor.dim() else tensor.to(device), weight
    )


def is_fused(ran):
    return ran.variant.startswith("linear") and ran.path != "reference"


def assert_no_reference(ran, device):
    """For float32, in which a GPU multiplies many tokens by experts in the reference."""
    references = {name for path, name in ran.kernels if path == "reference"}
    assert len(ran.kernels) > len(references)
    assert references <= ({"linear_experts"} if device == "cuda" else set())


def count_decoded(monkeypatch):
    """A list that gets the size of each stack decoded. A dispatch mode would change the path."""

    def counted(weight, *args):
        decoded.append(weight.shape[0])
        return dequantize(weight, *args)

    decoded, dequantize = [], fusedops.PackedWeight.dequantize
    monkeypatch.setattr(fusedops.PackedWeight, "dequantize", counted)
    return decoded


def forced(backend, *call, **options):
    """The back end that served it, and an Explanation. What the wheel lacks is compiled."""
    try:
        with backend.forced():
            return backend, fusedops.explain(*call, **options)
    except RuntimeError as error:
        if not re.search(r"cannot run linear\S+: the wheel does not have it", str(error)):
            raise
    return forced(Backend("cuda", "jit"), *call, **options)


def assert_reached(kernels, listed):
    """Each of the listed variants ran, and came from the wheel if that has it."""
    shipped = {*map(variants.name_of, variants.PRECOMPILED)}
    paths = ("jit", "precompiled") if HAS_GPU else ("interpreter",) * 2
    assert kernels == {(paths[name in shipped], name) for name in map(variants.name_of, listed)}


def call(backend, function, x, weight, *args, fused=None, **options):
    """`fused` says whether the kernel that never makes a dense weight must run, or must not.

    "batch" asks for the one for many tokens.
    """
    x, *args = (move(argument, backend.device) for argument in (x, *args))
    backend, ran = forced(backend, function, x, on(backend.device, weight), *args, **options)
    if fused is not None and backend.path != "reference":
        assert is_fused(ran) == bool(fused), ran.kernels
        assert fused != "batch" or ran.variant.startswith("linearbatch-"), ran.kernels
    if is_fused(ran) or backend.path == "reference":
        assert {path for path, _ in ran.kernels} <= (
            {"precompiled", "jit"} if backend.path == "auto" else {backend.path}
        )
    return ran.result.cpu()


def linear(backend, *args, **options):
    return call(backend, fusedops.linear, *args, **options)


def fuses(backend, name, dtype):
    return not backend.runs_triton or (name not in UNFUSED and dtype in HALVES)


def some_dtypes(backend, name):
    """The interpreter is slow: there the formats take turns with the two 16-bit dtypes."""
    return [HALVES[sum(name.encode()) % 2]] if backend.path == "interpreter" else DTYPES


def skip_in_interpreter(backend):
    if backend.path == "interpreter":
        pytest.skip("too slow for the interpreter")


def activations(shape, dense, dtype, outliers=False):
    """Seeded, not centred, and so small that the product fits float16."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) + 0.3
    if outliers:
        x[..., 5::97] *= 200
    size = (x.square().mean() * dense.double().square().mean() * shape[-1]).sqrt()
    return (x * min(1, 300 / size)).to(dtype)


def assert_within_ulps(result, expected):
    """Rule 1: one ULP, or two in float32."""
    info = torch.finfo(expected.dtype)
    exact = expected.double()
    ulp = info.eps * 2 ** exact.abs().clamp(min=info.tiny).log2().floor()
    allowed = ulp * (2 if expected.dtype == torch.float32 else 1)
    assert result.dtype == expected.dtype and result.shape == expected.shape
    assert (((result.double() - exact).abs() <= allowed) | (result == expected)).all()


def assert_accurate(result, x, dense, bias=None, dense_on=None):
    """Rule 2. `dense` is float32, and may have a matrix for each row of x.

    Our kernels are held to an ideal F.linear. A call of the real one is held to that `dense_on` its
    device, since cuBLAS may add in 16 bits.
    """

    def product(dtype):
        if dense.dim() == 2:
            return F.linear(
                x.double(), dense.to(dtype).double(), None if bias is None else bias.double()
            )
        sums = (dense.to(dtype).double() @ x.double()[..., None])[..., 0]
        return sums if bias is None else sums + bias

    # What F.linear gives at best: rounded weights, an exact sum, and one rounding of that.
    exact, best_dense = product(torch.float32), product(x.dtype).to(x.dtype)
    if dense_on == "cuda":
        moved = [
            None if tensor is None else move(tensor, "cuda")
            for tensor in (x.contiguous(), dense.to(x.dtype), bias)
        ]
        best_dense = F.linear(*moved).cpu()
    assert result.dtype == x.dtype and result.shape == exact.shape
    error, dense_error = ((values - exact).norm() / exact.norm() for values in (result, best_dense))
    assert error <= max(1.25 * dense_error, 1e-5)


def check_linear(backend, weight, tokens, dtype, fused, outliers=False, **options):
    dense = weights.dense(weight)
    x = activations((tokens, dense.shape[1]), dense, dtype, outliers)
    bias = activations((len(dense),), dense, dtype)
    result = linear(backend, x, weight, bias, fused=fused, **options)
    assert_accurate(
        result, x, dense, bias, None if fused and backend.path != "reference" else backend.device
    )
    return x, bias, result


def check_experts(backend, weight, ids, dtype, fused, shares_rows=True):
    dense = weights.dense(weight)
    experts, n, k = dense.shape
    x = activations((*ids.shape[: ids.dim() - shares_rows], k), dense, dtype)
    bias = activations((experts, n), dense, dtype)
    result = call(backend, fusedops.linear_experts, x, weight, ids, bias, fused=fused)
    is_known = (ids >= 0) & (ids < experts)
    assert (result[~is_known] == 0).all()
    rows = x.unsqueeze(-2).expand(*ids.shape, k) if shares_rows else x
    assert_accurate(result[is_known], rows[is_known], dense[ids[is_known]], bias[ids[is_known]])
    return result


def kernels_in(explanation):
    """By family. The interpreter's memory is the host's, so it fetches every stack."""
    families = [variant.partition("-")[0] for _, variant in explanation.kernels]
    return [family for family in families if HAS_GPU or family != "fetch"]
