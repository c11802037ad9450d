from collections import defaultdict

import pytest
import results
import timing
import torch

_rows = defaultdict(dict)


class Clock:
    """pytest-benchmark's timer. It moves only by what a measurement reports."""

    __name__ = "measured"
    now = 0.0

    def __call__(self):
        return self.now


CLOCK = Clock()


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "cuda"), help="default: the best one present")
    parser.addoption("--record", action="store_true", help="write the figures to results.json")


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.benchmark(timer=CLOCK))


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("device") or ("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield


@pytest.fixture
def report(benchmark, device):
    """Hands a measurement to pytest-benchmark, and adds its bandwidth."""

    def run(group, contender, measure, moved, rounds=11):
        def advance():
            CLOCK.now += measure()

        if device == "cpu" and "cost" not in group:
            rounds = max(rounds, timing.settle(measure))
        benchmark.group = f"{device} {group}"
        benchmark.pedantic(advance, rounds=rounds, warmup_rounds=1)
        if benchmark.stats is None:  # --benchmark-disable
            return
        seconds = benchmark.stats["median"]
        floor = moved / timing.copy_rate(device)
        benchmark.extra_info.update(
            contender=contender,
            gb_per_s=moved / seconds / 1e9,
            floor_fraction=floor / seconds,
            torch=torch.__version__,
            device=torch.cuda.get_device_name() if device == "cuda" else "cpu",
        )
        _rows[benchmark.group][contender] = (seconds, benchmark.extra_info)

    return run


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    row = "{:<38}{:<22}{:>11}{:>8}{:>10}{:>13}".format
    terminalreporter.section("bandwidth")
    terminalreporter.line(row("", "", "median us", "GB/s", "of floor", "x fusedops"))
    for group, contenders in _rows.items():
        for position, (name, (seconds, info)) in enumerate(contenders.items()):
            ratio = f"{seconds / contenders['fusedops'][0]:.2f}" if "fusedops" in contenders else ""
            figures = (
                f"{seconds * 1e6:.1f}",
                f"{info['gb_per_s']:.0f}",
                f"{info['floor_fraction']:.1%}",
            )
            terminalreporter.line(row("" if position else group, name, *figures, ratio))


def pytest_sessionfinish(session):
    figures = defaultdict(dict)
    for group, contenders in _rows.items() if session.config.getoption("record") else ():
        device, _, title = group.partition(" ")
        figures[device][title] = {
            name: {"us": round(seconds * 1e6, 2), "floor": round(info["floor_fraction"], 2)}
            for name, (seconds, info) in contenders.items()
        }
    for device, groups in figures.items():
        results.record(device, groups)
