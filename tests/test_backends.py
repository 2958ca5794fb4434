"""Routing, explanations and global state."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ON_GPU, make, sequence

import lstm_triton
from lstm_triton import explain, use_backend
from lstm_triton.kernels import device as kernel_device
from lstm_triton.measure.accuracy import rnn_tf32


def run_python(code):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_explain_on_the_kernels(launches):
    module = make("lstm", 256)
    x = sequence(module, 50, 32)
    assert explain(module, x).path == "resident" and "samples=8" in str(explain(module, x))
    with rnn_tf32(False):
        assert explain(module, x).path == "streamed" and "TF32 is off" in str(explain(module, x))
    assert "does not fit" in explain(make("lstm", 1025), x).reason
    assert explain(lstm_triton.GRUCell(5, 9, device=x.device), x[0]).path == "stepwise"
    assert not launches


def test_explain_on_the_cpu():
    module = make("lstm", 9, device="cpu")
    x = sequence(module, 3, 2)
    assert str(explain(module, x)) == "aten (float32): the tensors are on cpu"
    assert explain(module, x, lengths=torch.tensor([1, 2])).path == "reference"
    with use_backend("reference"):
        assert explain(module, x).path == "reference"
    assert explain(torch.nn.LSTM(5, 9), x).path == "torch.nn"
    with pytest.raises(TypeError, match="Module and its inputs, got function"):
        explain(lambda x: x, x)


def test_triton_never_falls_back(kernels):
    module = make("lstm", 9).double()
    with pytest.raises(RuntimeError, match="float64"):
        module(sequence(module, 3, 2))
    with pytest.raises(RuntimeError, match="tensors are on meta"):
        make("lstm", 9, device="meta")(torch.empty(3, 2, 5, device="meta"))


@pytest.mark.skipif(ON_GPU, reason="needs the simulator")
def test_an_old_gpu_is_named(kernels, simulator):
    import ptxsim
    import triton

    ptxsim.install(arch=75)
    try:
        with pytest.raises(RuntimeError, match="sm_75"):
            make("lstm", 9)(torch.zeros(3, 2, 5))
    finally:
        triton.runtime.driver.set_active(simulator)


def test_a_broken_driver_is_tried_once_for_a_gpu(monkeypatch):
    attempts = []
    monkeypatch.setattr(kernel_device, "_without_driver", {})
    monkeypatch.setattr(kernel_device, "active_driver", lambda: attempts.append(1) or 1 / 0)
    reasons = {kernel_device.obstacle(torch.device("cuda", 0), torch.float32).reason for _ in range(3)}
    assert reasons == {"Triton has no working GPU driver (division by zero)"} and len(attempts) == 1


def test_the_older_tf32_switch_works_too(kernels):
    module = make("lstm", 20)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert explain(module, sequence(module, 3, 2)).precision == "exact float32"


def test_use_backend_restores_and_validates():
    module = make("lstm", 9, device="cpu")
    with pytest.raises(ZeroDivisionError), use_backend("reference"):
        raise ZeroDivisionError
    assert explain(module, sequence(module, 3, 2)).path == "aten"
    with pytest.raises(ValueError, match="cudnn"), use_backend("cudnn"):
        pass


def test_blocks_that_end_out_of_order_leave_auto_behind():
    module, blocks = make("lstm", 9, device="cpu"), [use_backend("triton"), use_backend("reference")]
    for block in blocks:
        block.__enter__()
    paths = [block.__exit__(None, None, None) or explain(module, sequence(module, 3, 2)).path for block in blocks]
    assert paths == ["reference", "aten"]


def test_backward_keeps_the_backend_of_forward(launches):
    module = make("lstm", 20)
    y = module(sequence(module, 3, 2))[0]
    with use_backend("reference"), rnn_tf32(False):
        y.sum().backward()
    assert launches == ["resident_forward", "resident_backward"]


def test_importing_is_light():
    code = """
import sys, torch
before = set(sys.modules)
import lstm_triton
heavy = [name for name in set(sys.modules) - before if name.startswith(("triton", "torch._dynamo"))]
print(heavy, torch.cuda.is_initialized())
"""
    assert run_python(code) == "[] False\n"


def test_without_triton():
    code = """
import sys
sys.modules["triton"] = None
import torch, lstm_triton
lstm, x = lstm_triton.LSTM(5, 9, peephole=True), torch.randn(3, 2, 5)
lstm(x)[0].sum().backward()
with lstm_triton.use_backend("triton"):
    try:
        lstm(x)
    except RuntimeError as error:
        print(error)
"""
    assert "Triton is not installed" in run_python(code)
