"""Recording and replaying plain functions. The oracle is the function itself, on other inputs."""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import fusedops
from fusedops._replay.calls import NotReplayable
from fusedops._replay.replay import Replay, Trial, record_twice
from fusedops._replay.snapshot import Snapshot


def replay_of(function, *inputs):
    def trial():
        tensors = [torch.randn_like(tensor) for tensor in inputs]
        return Trial(lambda: function(*tensors), tensors, torch.empty(1))

    return Replay(record_twice(trial(), trial()))


def check(function, *inputs, tolerance=1e-5):
    """Gives how often the replay calls each op."""
    replay, static = replay_of(function, *inputs), [*map(torch.zeros_like, inputs)]
    run = replay.bound_to(static)
    for _ in range(2):
        fresh = [tensor.copy_(torch.randn_like(tensor)).clone() for tensor in static]
        expected = function(*fresh)
        torch.testing.assert_close(
            (run(), *static), (expected, *fresh), atol=tolerance, rtol=tolerance
        )
    return Counter(getattr(call.op, "_opname", "fused") for call in replay.recording.calls)


def test_a_router_and_its_weighted_sum_fuse(device):
    def mix(scores, outputs):
        weights = scores.softmax(-1).topk(4).values
        weights /= weights.sum(-1, keepdim=True)
        return F.rms_norm((outputs * weights[..., None]).sum(1), [32]) + torch.arange(
            32, device=device
        )

    inputs = torch.empty(3, 16, device=device), torch.empty(3, 4, 32, device=device)
    rest = {"fused": 2} if device == "cpu" else {"_softmax": 1, "fused": 1}
    assert check(mix, *inputs) == {"topk": 1, **rest}


def test_products_of_one_input_are_grouped_unless_it_changes(device):
    weights = [
        fusedops.pack(torch.randn(rows, 64, device=device) / 8, "Q8_0")
        for rows in (8, 16, 8, 24, 8)
    ]

    def products(x):
        results = [fusedops.linear(x, weight) for weight in weights[:4]]
        x.mul_(2)
        return torch.cat([*results, fusedops.linear(x, weights[4])], -1)

    calls = check(products, torch.empty(2, 64, device=device))
    counts = calls["linear_group"], calls["linear"], calls["linear_step"]
    assert counts == ((0, 0, 3) if device == "cuda" else (1, 2, 0))


def test_a_product_waits_for_its_bias(device):
    weight = fusedops.pack(torch.randn(8, 64, device=device) / 8, "Q8_0")
    calls = check(
        lambda x: fusedops.linear(x, weight, fusedops.linear(x, weight)),
        torch.empty(64, device=device),
    )
    assert calls == ({"linear": 1, "linear_step": 1} if device == "cuda" else {"linear": 2})


def test_a_run_that_is_too_long_is_cut():
    def long(x):
        for _ in range(150):
            x = (x.T * 0.9 + 0.1).T
        return x

    assert 1 < check(long, torch.empty(4, 6))["fused"] < 8


# On 4 x 4 matrices, of which some share their memory.
_STEPS = [
    lambda a, b: a + b,
    lambda a, b: (a * b).tanh(),
    lambda a, b: a.T,
    lambda a, b: a.reshape(2, 8).view(4, 4),
    lambda a, b: a[1].expand(4, 4) - b,
    lambda a, b: torch.cat(a.chunk(2, 1)[::-1], 1),
    lambda a, b: a.softmax(-1) * b.sum(0),
    lambda a, b: (a @ b) / 4,
    lambda a, b: a.flip(0),
    lambda a, b: a.double().float(),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.add_(b.sigmoid()),
    lambda a, b: a.copy_(b * 1),
    lambda a, b: (a[:2].neg_(), a)[1],
    lambda a, b: a.view(torch.int32).clone().view(torch.float32),
    lambda a, b: torch.tensor([1.0, 2, 3, 4], device=a.device).mul_(a[0]) + b,
    lambda a, b: a.clone().unsqueeze_(0)[0],
]


@pytest.mark.parametrize("seed", range(60))
def test_random_functions_with_views_and_writes(device, seed):
    if device == "cuda" and seed >= 8:
        pytest.skip("each compiles several kernels")
    captured = torch.randn(4, 4, device=device)

    def function(*inputs):
        rng, values = random.Random(seed), [*inputs, captured * 1]
        for _ in range(25):
            values.append(rng.choice(_STEPS)(rng.choice(values[-5:]), rng.choice(values)))
        return torch.stack(rng.sample(values, 6))

    check(
        function, torch.empty(4, 4, device=device), torch.empty(4, 4, device=device), tolerance=1e-4
    )


def _swallowing(x):
    try:
        return x * float(x[0])
    except Exception:
        return x


def _counting(x, count=[]):  # noqa: B006
    count.append(0)
    return x + len(count)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "on the host"),
        (lambda x: x * x.tolist()[0], r"on the host \(tolist"),
        (lambda x: torch.tensor([x[0], x[1]]), r"on the host \(tensor"),
        (lambda x: x * torch.equal(x, x), "on the host"),
        (_swallowing, "on the host"),
        (lambda x: x[x > 0].sum(), "size depends on data"),
        (lambda x: torch.where(x > 0)[0].sum(), "size may depend on data"),
        (lambda x: F.dropout(x), "random numbers"),
        (lambda x: x + x.data_ptr() % 2, "takes a tensor's address"),
        (lambda x: torch.empty_like(x) + x, "no op has filled"),
        (_counting, "differ from one step to the next"),
    ],
)
def test_what_a_recording_would_freeze_is_refused(device, function, reason):
    with pytest.raises(NotReplayable, match=reason):
        replay_of(function, torch.empty(4, device=device))


def test_work_that_torch_does_not_see_is_noticed(device):
    def hidden(x):
        result = x + 1
        with torch._C._DisableTorchDispatch():
            result *= 1.001
        return result

    with pytest.raises(NotReplayable, match="torch does not see all its work"):
        replay_of(hidden, torch.empty(4, device=device))


def test_recording_leaves_captured_tensors_as_they_were(device):
    count = torch.zeros((), device=device)
    run = replay_of(lambda x: x + count.add_(1), count).bound_to([torch.zeros_like(count)])
    assert [float(run()), float(run()), float(count)] == [1, 2, 2]


class Settings:
    factor = 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[0], "scale", 2),
        lambda model: setattr(model[0], "scale", torch.ones(3)),
        lambda model: setattr(model[0].weight, "data", model[0].weight.clone()),
        lambda model: setattr(model[0].settings, "factor", 2),
        lambda model: model[0].table["a"].append(3),
        lambda model: model.register_forward_hook(print),
        lambda model: model.append(torch.nn.ReLU()),
        lambda model: model.__setitem__(1, torch.nn.ReLU()),
        lambda model: model.eval(),
        lambda model: model.half(),
    ],
)
def test_a_snapshot_notices(change):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    vars(model[0]).update(scale=1, settings=Settings(), table={"a": [1, 2]})
    snapshot = Snapshot(model, lambda tensor: True)
    model.eval().train()
    model[0].table = {"a": [1, 2]}
    assert snapshot.matches(model)
    change(model)
    assert not snapshot.matches(model)
