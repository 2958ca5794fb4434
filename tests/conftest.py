import os
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import DEVICE, ON_GPU

import lstm_triton
from lstm_triton.backend import fused
from lstm_triton.kernels import device as kernel_device
from lstm_triton.kernels.plan import resident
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

    whole = kernel_device.limits_of(torch.empty(0, device=DEVICE).device)

    def shrink(count, clusters=False):
        if count > whole.sms:
            pytest.skip(f"needs {count} SMs")
        if clusters and not whole.is_hopper:
            pytest.skip("needs clusters")
        limits = whole._replace(sms=count, clusters=lambda blocks: count // blocks if clusters else 0)
        monkeypatch.setattr(kernel_device, "limits_of", lambda device: limits)
        forget_prepared_calls()
        if simulator:
            monkeypatch.setattr(simulator, "sms", count)

    return shrink


@pytest.fixture
def shared_plan(few_sms, monkeypatch):
    """Leaves a layer that several blocks share no other tiling than this, on a device of that many SMs."""

    def choose(sms, units, tiles, in_cluster):
        few_sms(sms, clusters=in_cluster)
        tiling = partial(resident.shared_tiling, units=units, tiles=tiles, in_cluster=in_cluster)
        monkeypatch.setattr(resident, "_shared_tilings", lambda cell, hidden, limits: [tiling(cell, hidden)])
        monkeypatch.setattr(resident, "_may_be_default", lambda tiling: True)

    return choose


@pytest.fixture
def large_products(kernels, monkeypatch):
    """Runs the products of even the smallest call as those of a large one."""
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
    yield from _launched(left_out=("project_input", "parameter_gradients", "grouped_products", "add_parts"))


@pytest.fixture
def all_launches(kernels):
    yield from _launched(left_out=())
