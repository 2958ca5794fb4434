import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import DEVICE, ON_GPU

import lstm_triton
from lstm_triton.backend import fused
from lstm_triton.kernels import device as kernel_device
from lstm_triton.runtime import preparation, routing

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def forget_prepared_calls():
    preparation.forget()
    fused.forget()


@pytest.fixture(autouse=True)
def fresh_calls():
    """Tests swap the driver and shrink the device, which nothing else can."""
    forget_prepared_calls()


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
        if ON_GPU and count > kernel_device.multiprocessors(torch.device("cuda", torch.cuda.current_device())):
            pytest.skip(f"needs {count} SMs")
        monkeypatch.setattr(kernel_device, "multiprocessors", lambda device: count)
        forget_prepared_calls()
        if simulator:
            monkeypatch.setattr(simulator, "sms", count)

    return shrink


@pytest.fixture
def on_cublas(kernels, monkeypatch):
    """Sends the products of even the smallest call to cuBLAS, as those of a large one go."""
    monkeypatch.setattr("lstm_triton.kernels.products.launcher.most_rows_of_small_call", lambda signature: 0)


@pytest.fixture
def auto(kernels, monkeypatch):
    """The default backend, with the simulator counted as a GPU."""
    monkeypatch.setattr(routing, "GPU", DEVICE)
    with lstm_triton.use_backend("auto"):
        yield


def _launched(left_out):
    import triton

    names = []

    def record(metadata):
        if (name := metadata.get()["name"]) not in left_out:
            names.append(name)

    triton.knobs.runtime.launch_enter_hook.add(record)
    yield names
    triton.knobs.runtime.launch_enter_hook.remove(record)


@pytest.fixture
def launches(kernels):
    """The name of each time loop or single step launched, oldest first."""
    yield from _launched(left_out=("project_input", "parameter_gradients"))


@pytest.fixture
def all_launches(kernels):
    yield from _launched(left_out=())
