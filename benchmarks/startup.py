"""What a new process pays: the import, and the first call of each workload. Run it on its own."""

import importlib
import sys
import time
from typing import Any

import torch


def time_first_call(name: str, work: Any, device: str) -> None:
    import fusedops

    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    ran = fusedops.explain(work.op, *work.args)
    torch.get_device_module(device).synchronize()
    print(f"first call of {name} ({ran.path}): {(time.perf_counter() - start) * 1e3:.2f} ms")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    start = time.perf_counter()
    import fusedops
    from fusedops._cli import workloads

    print(f"import fusedops, after torch: {(time.perf_counter() - start) * 1e3:.1f} ms")
    import cases

    for name, make in cases.SMALL.items():
        time_first_call(name, make(device), device)
    print("Triton imported:", "triton" in sys.modules)

    # With an empty FUSEDOPS_CACHE_DIR this compiles. Run it again to see the disk cache.
    if "--import-triton" in sys.argv:
        importlib.import_module("triton")
    time_first_call("the graph workload", workloads.graph((6, 14, 20, 2), device), device)
    print("Triton imported:", "triton" in sys.modules)

    def norm(x: torch.Tensor) -> Any:
        normed = torch.nn.functional.rms_norm(x, x.shape[1:])
        return fusedops.quantize_dynamic(normed, [1, x.shape[1]], torch.float8_e4m3fn)

    x = torch.randn(16, 4096, dtype=torch.bfloat16, device=device)
    time_first_call("RMSNorm and FP8", workloads.Workload(fusedops.fuse(norm), (x,), norm), device)


if __name__ == "__main__":
    main()
