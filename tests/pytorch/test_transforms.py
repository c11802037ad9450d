"""Every op, and `fuse`, against eager under each transform of `torch.func` and each grad mode."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from backends import run_python
from oracle import assert_same_bits, random_values
from registered import OPS
from torch import func
from torch.autograd import forward_ad

import fusedops
from fusedops import fuse
from fusedops._ops.registry import as_tuple
from fusedops.fuser import FuseError

SHAPE = (4, 6)
Q = oracle.random_bits(SHAPE, torch.int8) // 16


def straight_through(x):
    with torch.no_grad():
        error = x.round() - x
    return (x + error) * x


def no_op_without_grad(x):
    with torch.no_grad():
        same = x.to(x.dtype)  # x itself, which keeps its gradient
    return same * x


FUSED = {
    "square": lambda x: x * x,
    "identity": lambda x: x,
    "smooth": lambda x: torch.cat([F.silu(x).clamp(max=2.0) * x.T.T[:1], x.tanh() / 3]),
    "ours": lambda x: fusedops.scale_mul_tensor(x, x[0] * x[1]),
    "through_integers": lambda x: x * x.int().to(x.dtype),
    "straight_through": straight_through,
    "no_op_without_grad": no_op_without_grad,
}


def blocks(x):
    return x[:2, :2].repeat_interleave(2, 0).repeat_interleave(3, 1)


# Ours and eager's, as functions of one float tensor and of integer codes.
AFFINE = {
    "scale_mul": (lambda x, q: fusedops.scale_mul(x * x, 0.3), lambda x, q: x * x * 0.3),
    "scale_mul_tensor": (lambda x, q: fusedops.scale_mul_tensor(x, x[0]), lambda x, q: x * x[0]),
    "dequantize_per_tensor": (
        lambda x, q: fusedops.dequantize_per_tensor(q, x[0, 0], x[1, 1], x.dtype),
        lambda x, q: (q - x[1, 1:2]) * x[0, :1],
    ),
    "dequantize_per_channel": (
        lambda x, q: fusedops.dequantize_per_channel(q, x[0], x[1], 1, x.dtype),
        lambda x, q: (q - x[1]) * x[0],
    ),
    "dequantize_per_block": (
        lambda x, q: fusedops.dequantize_per_block(q, x[:2, :2], x[2:, :2], [2, 3], x.dtype),
        lambda x, q: (q - blocks(x[2:])) * blocks(x),
    ),
}


def pair(name, device):
    """Ours and eager's, as functions of one float tensor."""
    if name in FUSED:
        return fuse(FUSED[name]), FUSED[name]
    if name in AFFINE:
        ours, eager = AFFINE[name]
        return (lambda x: ours(x, Q.to(device))), (lambda x: eager(x, Q.to(device)))
    assert OPS[name].gradient in (None, "weight")  # so its result is a constant, here a factor
    args = OPS[name].sample((8, 256), device)
    expected = as_tuple(getattr(oracle, name)(*args))[0].to(device)

    def times(x, factor):
        return x * x * factor.flatten()[: x.numel()].double().view(SHAPE).clamp(-9, 9)

    return (
        lambda x: times(x, as_tuple(getattr(fusedops, name)(*args))[0]),
        lambda x: times(x, expected),
    )


def total(function):
    return lambda x: function(x).sin().sum()


def with_dual(function, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))))


def backward_in(mode):
    def run(function, x):
        x = x.clone().requires_grad_()
        loss = total(function)(x)
        with mode():
            return torch.autograd.grad(loss, x)

    return run


def late_vjp(function, x):
    result, pull_back = func.vjp(function, x)
    return result, pull_back(result.cos())


def batch(x, size):
    return x * torch.arange(size, device=x.device)[:, None, None]


TRANSFORMS = {
    "grad": lambda f, x: func.grad(total(f))(x),
    "vjp": late_vjp,
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "vmap": lambda f, x: [func.vmap(f)(batch(x, size)) for size in (0, 1, 3)],
    "hessian": lambda f, x: func.hessian(total(f))(x),
    "grad_of_grad": lambda f, x: func.grad(total(func.grad(total(f))))(x),
    "grad_of_jvp": lambda f, x: func.grad(total(lambda x: func.jvp(f, (x,), (x,))[1]))(x),
    "vmap_of_grad": lambda f, x: func.vmap(func.grad(total(f)))(batch(x, 2)),
    "grad_of_vmap": lambda f, x: func.grad(total(func.vmap(f)))(batch(x, 2)),
    "grad_under_no_grad": lambda f, x: torch.no_grad()(func.grad(total(f)))(x),
    "jvp_of_no_grad": lambda f, x: func.jvp(torch.no_grad()(f), (x,), (x,)),
    "dual": with_dual,
    "batched_backward": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "backward": backward_in(torch.enable_grad),
    "backward_in_inference_mode": backward_in(torch.inference_mode),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", [*OPS, *FUSED])
def test_derivatives_are_eagers(device, name, transform):
    ours, eager = pair(name, device)
    x = random_values(SHAPE, torch.float64).to(device) / 8
    ran = fusedops.explain(TRANSFORMS[transform], ours, x)
    assert ran.path not in ("none", "reference")
    torch.testing.assert_close(ran.result, TRANSFORMS[transform](eager, x))


@pytest.mark.parametrize("name", OPS)
def test_vmap_of_no_samples(device, name):
    first, *rest = OPS[name].sample((8, 256), device)
    results = func.vmap(lambda first: OPS[name].overloads(first, *rest))(first[None][:0])
    singles = as_tuple(OPS[name].overloads(first, *rest))
    for result, single in zip(as_tuple(results), singles, strict=True):
        assert (result.shape, result.dtype) == ((0, *single.shape), single.dtype)


@pytest.mark.parametrize(
    "transform", [lambda f: f, lambda f: torch.compile(f, backend="aot_eager")]
)
def test_only_results_that_depend_on_a_gradient_require_one(device, transform):
    def function(x, y):
        with torch.no_grad():
            stopped = x * 2
        rounded = fusedops.cast_floordiv(x, [2], ["float32"])
        return x + y, y * 2, stopped + y, x.int().float(), rounded, torch.where(x > 0, y, -y)

    torch.compiler.reset()
    args = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
    flags = [result.requires_grad for result in transform(fuse(function))(*args)]
    assert flags == [result.requires_grad for result in function(*args)] == [True] + [False] * 5


def test_autocast_does_not_reach_the_gradient_of_fuse(device):
    x = random_values((64,), torch.bfloat16).to(device).div(16).requires_grad_()
    expected = torch.autograd.grad((x.exp() * x).sum(), x)
    with torch.autocast(device, torch.bfloat16):
        loss = fuse(lambda x: x.exp() * x)(x).sum()
        assert_same_bits(torch.autograd.grad(loss, x), expected)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@pytest.mark.parametrize("compiled", [False, True])
def test_other_grad_modes_inside_fuse_are_refused_only_if_they_matter(compiled):
    x = torch.ones(3, requires_grad=True)
    for outer, function in [
        (torch.enable_grad, lambda x: Doubling.apply(x) * x),
        (torch.enable_grad, lambda x: torch.inference_mode()(lambda: x * 2)() + x),
        (torch.no_grad, lambda x: torch.enable_grad()(lambda: x * 2)()),
    ]:
        torch.compiler.reset()
        fused = torch.compile(fuse(function), backend="aot_eager", disable=not compiled)
        with outer():
            assert_same_bits(fused(x.detach()), function(x.detach()))
            try:
                result = fused(x)
            except FuseError as refusal:
                assert "gradients through" in str(refusal)
                continue
        assert compiled
        ones = torch.ones(3)
        assert_same_bits(
            *(torch.autograd.grad(output, x, ones) for output in (result, function(x)))
        )


def float_out(op, args):
    """A keyword of `.out`, all of them with their tensors, and what the first must hold."""
    results = as_tuple(op.overloads.default(*args))
    outs = dict(zip(op.outs, map(torch.ones_like, results), strict=True))
    return op.outs[-1], outs, results[-1]


def with_float_result(name, device):
    args = OPS[name].sample((8, 256), device)
    if name == "cast_floordiv":
        return args[0], [3], ["float32"]
    return (
        (*args[:-1], torch.float8_e4m3fn) if OPS[name].affine and "quantize" in name[:8] else args
    )


@pytest.mark.parametrize("mode", ["reverse", "dual", "vjp", "jvp", "compiled"])
@pytest.mark.parametrize("name", OPS)
def test_a_tracked_out_is_refused_or_loses_its_derivative(device, name, mode):
    op, args = OPS[name], with_float_result(name, device)
    keyword, outs, expected = float_out(op, args)

    def overwritten(weight):
        out = (weight * 2).to(expected.dtype)
        op.overloads.out(
            *args, **{key: tensor.clone() for key, tensor in outs.items()} | {keyword: out}
        )
        return out.float()

    def reverse(function):
        result = function(weight.requires_grad_())
        return result, torch.autograd.grad(result, weight, torch.ones_like(weight))[0]

    def vjp():
        result, pull_back = func.vjp(overwritten, weight)
        return result, pull_back(torch.ones_like(weight))[0]

    torch.compiler.reset()
    weight = torch.ones(expected.shape, device=device)
    run = {
        "reverse": lambda: reverse(overwritten),
        "dual": lambda: with_dual(overwritten, weight),
        "vjp": vjp,
        "jvp": lambda: func.jvp(overwritten, (weight,), (weight,)),
        "compiled": lambda: reverse(torch.compile(overwritten, backend="aot_eager")),
    }[mode]
    if op.gradient or mode == "compiled":
        with pytest.raises(RuntimeError, match="out= does not support"):
            run()
    else:
        result, derivative = run()
        assert_same_bits(result.detach(), expected.float())
        assert not derivative.any()


@pytest.mark.parametrize("name", AFFINE)
def test_out_refuses_an_input_with_a_tangent(device, name):
    args = list(OPS[name].sample((8, 256), device))
    at = next(at for at, argument in enumerate(args) if argument.is_floating_point())
    out = OPS[name].overloads(*args)
    with forward_ad.dual_level():
        args[at] = forward_ad.make_dual(args[at], torch.ones_like(args[at]))
        with pytest.raises(NotImplementedError, match="out= does not support forward mode"):
            OPS[name].overloads(*args, out=out)


def test_a_result_without_a_gradient_has_no_tangent(backend):
    x = torch.ones(4, device=backend.device)
    with backend.forced():
        assert with_dual(lambda x: fusedops.cast_floordiv(x, [1], ["float32"]), x)[1] is None


@pytest.mark.parametrize(
    "moved",
    [
        "torch._C._any_requires_grad",
        "torch._functorch.utils.enable_single_level_autograd_function",
        "torch._C._AutoDispatchBelowAutograd",
    ],
)
def test_a_private_name_of_torch_may_move(moved):
    code = f"""
        import warnings, torch
        kept = {moved}
        del {moved}
        import fusedops
        {moved} = kept  # for torch's own use
        x, square = torch.tensor([1.0, 2.0]), fusedops.fuse(lambda x: x * x)
        with warnings.catch_warnings(record=True) as seen:
            for call in (square, lambda x: fusedops.scale_mul_tensor(x, x)):
                assert torch.func.jacrev(call)(x).tolist() == [[2, 0], [0, 4]]
                assert call(x).tolist() == [1, 4]
        assert fusedops.scale_mul(x, 3.0, out=torch.empty(2)).tolist() == [3, 6]
        assert fusedops.cast_floordiv(x, [2], ["float32"], out=torch.empty(2)).tolist() == [0, 1]
        with torch.inference_mode():
            paths = [fusedops.explain(square, x).path, fusedops.explain('scale_mul', x, 2.0).path]
        print([each.category.__name__ for each in seen], "reference" in paths or "none" in paths)
    """
    assert run_python(code) == "['FallbackWarning'] False"
