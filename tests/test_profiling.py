"""What `FlopCounterMode` and the profiler see."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import DEVICE, make, pack, sequence
from torch.utils.flop_counter import FlopCounterMode

import lstm_triton


def flops(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def train(module, x, *hx):
    module(x, *hx)[0].sum().backward()


@pytest.mark.parametrize("input_grad, weight_grad", [(True, True), (False, True), (True, False)])
def test_the_kernels_count_as_many_flops_as_the_references_matmuls(input_grad, weight_grad, launches):
    module = make("lstm", 20, num_layers=2, bidirectional=True, batch_first=True).requires_grad_(weight_grad)
    x = sequence(module, 3, 2).requires_grad_(input_grad)
    hx = tuple(torch.zeros(4, 2, 20, device=DEVICE, requires_grad=True) for _ in "hc")
    runs = lambda: module(x, hx), lambda: train(module, x, hx)
    got = list(map(flops, runs))
    assert "resident_backward" in launches and got[0] == 2 * 6 * 2 * 80 * (5 + 20 + 40 + 20)
    with lstm_triton.use_backend("reference"):
        assert got == list(map(flops, runs))


@pytest.mark.parametrize("where", sorted({"cpu", DEVICE}))
def test_the_fallback_is_counted_too(where, monkeypatch):
    monkeypatch.setattr("lstm_triton.runtime.routing.GPU", "none")
    module = make("lstm", 20, device=where, bias=False)
    x, forward = sequence(module, 3, 2).requires_grad_(), 2 * 6 * 80 * 25
    assert (flops(lambda: module(x)), flops(lambda: train(module, x))) == (forward, 3 * forward)
    assert flops(lambda: module(pack(module, x, torch.tensor([3, 1])))) == forward * 4 // 6


def test_the_counter_may_be_imported_after_the_package():
    code = """
import torch, lstm_triton
from torch.utils.flop_counter import FlopCounterMode
print(torch.ops.lstm_triton.stack_forward in FlopCounterMode().flop_registry)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1], text=True, timeout=120)
        == "True\n"
    )


def test_the_profiler_names_both_passes_and_inference(launches):
    module = make("lstm", 20)
    x = sequence(module, 3, 2)
    module(x)  # a call that was prepared before the profiler began
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        train(module, x)
        with torch.no_grad():
            module(x)
    names = [event.name for event in profiler.events() if event.name.startswith("lstm_triton")]
    assert names == ["lstm_triton::lstm", "lstm_triton::lstm_backward", "lstm_triton::lstm"]
