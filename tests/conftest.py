import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import ON_GPU

import lstm_triton
from lstm_triton.kernels import device as kernel_device

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def simulator():
    if ON_GPU:
        return None
    import ptxsim

    return ptxsim.install(arch=int(os.environ.get("SIMULATED_ARCH", 90)))


@pytest.fixture
def kernels(simulator):
    """The compiled kernels: on the GPU if there is one, else on the simulator, where fresh memory holds NaN."""
    torch.use_deterministic_algorithms(not ON_GPU)
    with lstm_triton.use_backend("triton"):
        yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["kernels", "fallback"])
def device(request):
    """Runs a test on the kernels, then on the CPU fallback."""
    if request.param == "kernels":
        request.getfixturevalue("kernels")
    return "cuda" if ON_GPU and request.param == "kernels" else "cpu"


@pytest.fixture
def few_sms(kernels, simulator, monkeypatch):
    """Shrinks the device, so that small batches reach the plans of large ones."""

    def shrink(count):
        monkeypatch.setattr(kernel_device, "multiprocessors", lambda device: count)
        if simulator:
            monkeypatch.setattr(simulator, "sms", count)

    return shrink


@pytest.fixture
def launches(kernels):
    """The name of each kernel launched, oldest first."""
    import triton

    names = []

    def record(metadata):
        names.append(metadata.get()["name"])

    triton.knobs.runtime.launch_enter_hook.add(record)
    yield names
    triton.knobs.runtime.launch_enter_hook.remove(record)
