import os

import pytest
from backends import BACKENDS, DEVICES, HAS_GPU
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_OFFLINE"] = "1"  # or importing bitsandbytes would look for kernels to download
os.environ["USE_HUB_KERNELS"] = "NO"  # offline, transformers could load no model onto a GPU
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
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
def private_caches(tmp_path_factory):
    os.environ.setdefault("FUSEDOPS_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
    # Workers that share Inductor's cache queue up behind its probes of the compiler.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


@pytest.fixture(scope="session", params=BACKENDS, ids=str)
def backend(request):
    return request.param


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    return request.param
