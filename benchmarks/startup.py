"""What a new process pays: the import, and the first call of each workload. Run it on its own.

With an empty FUSEDOPS_CACHE_DIR it compiles the fused functions. Run it again for the disk cache.
"""

import argparse
import importlib
import sys
import time
from typing import Any

import results
import torch


def first_call(work: Any, device: str) -> float:
    import fusedops

    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    ran = fusedops.explain(work.op, *work.args)
    torch.get_device_module(device).synchronize()
    assert ran.path != "reference"
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--import-triton", action="store_true", help="so that it does not count")
    parser.add_argument("--record", action="store_true", help="write the figures to results.json")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    start = time.perf_counter()
    import fusedops
    from fusedops._cli import workloads

    seconds = {"import": time.perf_counter() - start}
    import cases

    seconds["op"] = max(first_call(make(device), device) for make in cases.SMALL.values())
    assert "triton" not in sys.modules
    if options.import_triton:
        importlib.import_module("triton")

    def norm(x: torch.Tensor) -> Any:
        normed = torch.nn.functional.rms_norm(x, x.shape[1:])
        return fusedops.quantize_dynamic(normed, [1, x.shape[1]], torch.float8_e4m3fn)

    x = torch.randn(16, 4096, dtype=torch.bfloat16, device=device)
    seconds["graph"] = first_call(workloads.graph((6, 14, 20, 2), device), device)
    seconds["norm"] = first_call(workloads.Workload(fusedops.fuse(norm), (x,), norm), device)

    state = "with Triton" if "triton" in sys.modules else "without Triton"
    print(
        state, *(f"{step}: {duration * 1e3:.1f} ms" for step, duration in seconds.items()), sep="\n"
    )
    if options.record:
        figures = {
            f"startup {step}": {state: {"ms": round(duration * 1e3, 1)}}
            for step, duration in seconds.items()
        }
        results.record(device, figures)


if __name__ == "__main__":
    main()
