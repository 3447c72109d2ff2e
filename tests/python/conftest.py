import os
import sys

import pytest

pytest.register_assert_rewrite("budget_claims", "claims", "gpus", "jobs")
import gpus  # noqa: E402
from jobs import EXAMPLES, Launcher, seed_torch  # noqa: E402

# Forking is safe only while no thread pool has started. The ranks share the cores anyway.
os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
os.environ["USE_HUB_KERNELS"] = "0"  # On a GPU, Transformers would download some.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# gpus.py starts its own processes, with the GPUs that are hidden from the rest.
os.environ.setdefault("HIDDEN_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
for name in [name for name in os.environ if name.startswith("SDCWATCH_")]:
    del os.environ[name]
sys.path.insert(0, str(EXAMPLES))


@pytest.fixture(autouse=True)
def _seeded():
    seed_torch()


@pytest.fixture(scope="module")
def launch(request):
    """A module's `IMPORTS` are imported once, before its jobs are forked."""
    launcher = Launcher("torch._dynamo", "common", *getattr(request.module, "IMPORTS", ()))
    yield launcher
    launcher.close()


@pytest.fixture(scope="session")
def launch_on_gpus():
    """As `launch`, on real or simulated GPUs. Without either, the test is skipped."""
    launcher = gpus.Launcher("torch._dynamo", "gpu_jobs")
    yield launcher
    launcher.close()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "evidence"
