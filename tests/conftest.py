import os

import pytest
from backends import BACKENDS, DEVICES, HAS_GPU
from hypothesis import HealthCheck, settings

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FUSEDOPS_TEST_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    os.environ.setdefault("FUSEDOPS_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))


@pytest.fixture(scope="session", params=BACKENDS, ids=str)
def backend(request):
    return request.param


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    return request.param
