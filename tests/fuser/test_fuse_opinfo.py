"""PyTorch's own samples of its operations, fused and in eager."""

import math

import fuse_oracle
import pytest
import torch
from torch.utils._pytree import tree_leaves

import fusedops
from fusedops.fuser import FuseError
from fusedops.fuser._calls.formulas import FORMULAS

pytestmark = pytest.mark.xdist_group("opinfo")  # the import takes seconds
DTYPES = [
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.float16,
    torch.int64,
    torch.int8,
    torch.uint8,
    torch.bool,
]
OTHERS = [
    "addcdiv",
    "addcmul",
    "lerp",
    "masked_fill",
    "where",
    "clamp",
    "zeros_like",
    "ones_like",
    "full_like",
    "clone",
    "contiguous",
    "nn.functional.leaky_relu",
    "nn.functional.gelu",
    "nn.functional.hardswish",
    "nn.functional.glu",
    "chunk",
    "split",
    "unbind",
    "stack",
    "cat",
    "view",
    "reshape",
    "flatten",
    "unflatten",
    "squeeze",
    "narrow",
    "select",
    "repeat_interleave",
    "sum",
    "mean",
    "amax",
    "amin",
    "var",
    "std",
    "softmax",
    "log_softmax",
    "nn.functional.rms_norm",
    "nn.functional.layer_norm",
]


@pytest.fixture(scope="module")
def entries():
    from torch.testing._internal import common_methods_invocations as infos

    kinds = (infos.UnaryUfuncInfo, infos.BinaryUfuncInfo)
    pointwise = [info for info in infos.op_db if isinstance(info, kinds)]
    return pointwise, [info for info in infos.op_db if info.name in OTHERS]


def agrees(entry, sample, dtype, device):
    """None if it is refused."""
    args = (sample.input, *sample.args)
    function = entry.op
    if function is getattr(torch.Tensor, entry.name, None):  # unbound, it takes only a Tensor
        function = lambda input, *rest, **options: getattr(input, entry.name)(*rest, **options)  # noqa: E731
    try:
        expected = function(*args, **sample.kwargs)
    except (RuntimeError, TypeError):
        return None
    if entry.name in ("fmod", "remainder") and expected.is_floating_point():
        # Eager's vectors give NaN where the quotient overflows float32.
        expected = function(args[0].double(), *args[1:]).to(expected.dtype)
    if entry.name.endswith("hardsigmoid"):  # a GPU's takes 1 / 6 in float32, even for float64
        expected = function(args[0].cpu()).to(args[0].device)
    try:
        ran = fusedops.explain(fusedops.fuse(function), *args, **sample.kwargs)
    except FuseError:
        return None
    assert all(path != "reference" for path, _ in ran.kernels) or not any(
        argument.dim() for argument in args if torch.is_tensor(argument)
    )
    for actual, wanted in zip(tree_leaves(ran.result), tree_leaves(expected), strict=True):
        is_narrow = wanted.dtype in (torch.bfloat16, torch.float16)
        unit = (
            torch.finfo(wanted.dtype).eps * (2 if is_narrow else 20)
            if wanted.is_floating_point()
            else 0
        )
        scale = max(
            [
                1,
                *(
                    argument.double().nan_to_num(0, 0, 0).abs().max().item()
                    for argument in args
                    if torch.is_tensor(argument) and argument.numel()
                ),
            ]
        )
        torch.testing.assert_close(
            actual,
            wanted,
            rtol=unit,
            atol=unit * min(scale, 10) / 2,
            equal_nan=True,
            msg=lambda text: f"{entry.name} {dtype} {sample.summary()}\n{text}",
        )
    return True


def check(entry, dtype, device, most):
    if not entry.supports_dtype(dtype, device) or entry.name.startswith("jiterator"):
        return []
    torch.manual_seed(0)
    samples = [*entry.sample_inputs(device, dtype)]
    return [
        agrees(entry, sample, dtype, device) for sample in samples[:: -(-len(samples) // most) or 1]
    ]


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(dtype, marks=pytest.mark.slow if at % 2 else ())
        for at, dtype in enumerate(DTYPES)
    ],
    ids=str,
)
def test_pointwise_entries(entries, device, dtype):
    most = 30 if device == "cpu" else 1  # a GPU compiles each
    found = {entry.full_name: check(entry, dtype, device, most) for entry in entries[0]}
    accepted = [name for name, results in found.items() if results and all(results)]
    assert len(accepted) >= (120 if dtype == torch.float32 else 70)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_views_reductions_and_the_rest(entries, dtype):
    accepted = {entry.name for entry in entries[1] if any(check(entry, dtype, "cpu", 60))}
    assert accepted == set(OTHERS) if dtype.is_floating_point else len(accepted) > 20


def test_special_values(entries, backend):
    sizes = [0, 1e-30, 0.3, 0.5, 1, 2, 3, 6, 25, 1e30, math.inf, math.nan]
    a = torch.tensor([*sizes, *(-float(size) for size in sizes)])
    for entry in entries[0]:
        name = entry.name.rpartition(".")[2]
        if name in (*FORMULAS, *fuse_oracle.LIBRARY) and name not in ("threshold", "sinc"):
            args = (a[:, None], a) if hasattr(entry, "rhs_make_tensor_kwargs") else (a,)
            expected = entry.op(*(argument.double() for argument in args))
            expected = entry.op(*args) if name == "nan_to_num" else expected
            result = backend.fuse(entry.op, *args).cpu()
            torch.testing.assert_close(
                result,
                expected.to(result.dtype),
                equal_nan=True,
                msg=lambda text, name=name: f"{name}: {text}",
            )
