"""What a new process pays: the import, and the first call of each workload. Run it on its own."""

import sys
import time

import torch


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    start = time.perf_counter()
    import fusedops

    print(f"import fusedops, after torch: {(time.perf_counter() - start) * 1e3:.1f} ms")
    import cases

    for name, make in cases.SMALL.items():
        work = make(device)
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        ran = fusedops.explain(work.op, *work.args)
        torch.get_device_module(device).synchronize()
        print(f"first call of {name} ({ran.path}): {(time.perf_counter() - start) * 1e3:.2f} ms")
    print("Triton imported:", "triton" in sys.modules)


if __name__ == "__main__":
    main()
