"""Training through Triton's real CUDA launcher, which the simulator's own driver replaces in every other test.

The launcher needs a process of its own, so the tests run this file as a script and read what it prints.
"""

import copy
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import lstm_triton
from lstm_triton.backend import fused
from lstm_triton.kernels.plan import resident

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU every test uses the real launcher")

CASES = {  # class, width, shape of the input, float32 precision
    "narrow": (lstm_triton.LSTM, 20, (3, 2, 5), "tf32"),
    "wide": (lstm_triton.LSTM, 130, (3, 2, 5), "tf32"),
    "stack": (partial(lstm_triton.LSTM, num_layers=2), 20, (3, 2, 5), "tf32"),
    "exact": (lstm_triton.LSTM, 20, (3, 2, 5), "ieee"),
    "cell": (lstm_triton.LSTMCell, 20, (2, 5), "ieee"),
}
TOLERANCES = {"tf32": 2e-3, "ieee": 2e-5}


def results_and_gradients(module, x):
    outputs = tree_leaves(module(x.requires_grad_()))
    loss = sum(each.sin().sum() for each in outputs)
    with ThreadPoolExecutor(1, "backward") as thread:  # as autograd does for CUDA tensors
        return [*outputs, *thread.submit(torch.autograd.grad, loss, [x, *module.parameters()]).result()]


def errors_in_training(case):
    layer, hidden, shape, precision = CASES[case]
    torch.backends.cudnn.rnn.fp32_precision = torch.backends.cuda.matmul.fp32_precision = precision
    module, x = layer(shape[-1], hidden), torch.randn(shape)
    with lstm_triton.use_backend("reference"):
        want = results_and_gradients(copy.deepcopy(module).double(), x.double())
    with lstm_triton.use_backend("triton"):
        got = results_and_gradients(module, x)
    # W_hh of a cell that starts from zeros has no gradient, which must come out as exactly none.
    return [((a - b).norm() / b.norm().clamp(min=1e-30)).item() for a, b in zip(got, want, strict=True)]


def main(folder):
    from ptxsim import real_launcher

    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)  # fresh memory holds NaN
    driver, found = real_launcher.install(folder), {"stream": real_launcher.STREAM, "refusal": ""}
    for case in CASES:
        driver.launched.clear()
        found[case] = {"errors": errors_in_training(case), "launched": [each._asdict() for each in driver.launched]}
    with mock.patch.object(resident, "_may_be_default", lambda tiling: tiling.in_cluster):
        driver.launched.clear()
        fused.forget()
        found["cluster"] = {"errors": errors_in_training("wide"), "sizes": [each.cluster for each in driver.launched]}
    fused.forget()
    driver.cooperative_blocks = 1
    try:
        errors_in_training("exact")
    except RuntimeError as error:
        found["refusal"] = str(error)
    print(json.dumps(found))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    command = [sys.executable, __file__, tmp_path_factory.mktemp("libcuda")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


@pytest.mark.parametrize("case", CASES)
def test_training_is_right_with_backward_on_a_second_thread(report, case):
    errors, launched = report[case]["errors"], report[case]["launched"]
    assert all(error < TOLERANCES[CASES[case][-1]] for error in errors), errors
    assert {each["thread"] for each in launched} == {"MainThread", "backward_0"}
    assert {each["stream"] for each in launched} == {report["stream"]}


@pytest.mark.parametrize("case", ["wide", "stack"])
def test_blocks_that_wait_for_each_other_ask_for_a_cooperative_launch_in_both_passes(report, case):
    threads = {each["thread"] for each in report[case]["launched"] if each["cooperative"]}
    assert threads == {"MainThread", "backward_0"}


def test_a_cluster_is_launched_as_one(report):
    assert report["cluster"]["sizes"].count(5) == 2 and max(report["cluster"]["errors"]) < TOLERANCES["tf32"]


def test_a_refused_cooperative_launch_is_named(report):
    assert "too many blocks in cooperative launch" in report["refusal"]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
