"""`lstm-triton check`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import DEVICE, ON_GPU

import lstm_triton
from bench import rows
from lstm_triton.cli import check, main
from lstm_triton.kernels.plan import MOST_SMALL_ROWS
from lstm_triton.measure import cases
from lstm_triton.measure.accuracy import TOLERANCES, rnn_tf32
from lstm_triton.measure.workers import Workers


def run_check(capsys, *names, jobs=0):
    try:
        main(["check", "--jobs", str(jobs), "--only", *names])
    except SystemExit as stop:
        return stop.code, capsys.readouterr().out
    return 0, capsys.readouterr().out


def test_right_kernels_pass(launches, capsys):
    status, out = run_check(capsys, "lstm-narrow", "relu-exact", "rnn-cell-autocast", "many-rows-autocast")
    assert status == 0 and len(re.findall(r"^ok .* error \d", out, re.MULTILINE)) == 4, out
    assert f"torch {torch.__version__}" in out and out.endswith("verdict: all 4 cases match float64\n")
    assert {"resident_forward", "resident_backward"} < set(launches)


def test_the_cases_cover_each_family_cell_and_dtype(kernels):
    families = {}
    for case in cases.CASES:
        module, args, keywords = case.call(torch.device(DEVICE))
        with rnn_tf32(case.precision != "float32"):
            how = lstm_triton.explain(module, *args, **keywords)
        if case.steps == 1 or isinstance(module, torch.nn.RNNCellBase):
            family = "single step"
        elif case.steps * case.batch > MOST_SMALL_ROWS:
            family = "cuBLAS"
        else:
            family = "streamed" if how.path != "resident" else "shared" if how.plan.tiling.blocks > 1 else "one block"
        families.setdefault(family, set()).add(case.precision)
    reduced = {"tf32", "float16", "bfloat16"}
    assert families["one block"] == families["shared"] == reduced
    assert families["cuBLAS"] == families["single step"] == set(TOLERANCES)
    assert families["streamed"] >= {"float32", "tf32", "float16"}
    assert {case.layer.__name__ for case in cases.CASES} == {"LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"}
    assert {case.precision for case in cases.CASES if case.autocast} == {"float16", "bfloat16"}


@pytest.mark.parametrize("training", [True, False])
def test_a_planted_fault_fails(training, kernels, monkeypatch, capsys):
    forward = lstm_triton.LSTMCell.forward

    def one_unit_off(self, x, hx):
        h, c = forward(self, x, hx)
        planted = x.dtype != torch.float64 and torch.is_grad_enabled() == training
        return torch.cat([h[:, :-1], h[:, -1:] * (1 + 1e-3 * planted)], 1), c

    monkeypatch.setattr(lstm_triton.LSTMCell, "forward", one_unit_off)
    status, out = run_check(capsys, "lstm-cell")
    assert status == 1 and "WRONG   lstm-cell" in out and "verdict: 1 of 1 cases FAILED: lstm-cell" in out
    assert ("in inference" in out) != training


def test_a_case_that_raises_does_not_end_the_check(kernels, monkeypatch, capsys):
    monkeypatch.setattr(lstm_triton.GRU, "forward", lambda *args, **kwargs: 1 / 0)
    status, out = run_check(capsys, "gru-narrow", "lstm-cell")
    assert status == 1 and re.search(r"FAILED  gru-narrow +ZeroDivisionError.*\nok +lstm-cell", out)


def test_in_child_processes(kernels, monkeypatch, capsys):
    if not ON_GPU:
        monkeypatch.setattr(check, "Workers", lambda count: Workers(count, setting=rows.simulated))
    status, out = run_check(capsys, "lstm-cell", jobs=2)
    assert status == 0 and re.search(r"ok +lstm-cell", out), out


def test_without_a_gpu_it_says_so():
    done = subprocess.run(
        [sys.executable, "-m", "lstm_triton", "check"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == check.NO_GPU == 3 and "verdict" not in done.stdout
    assert "nothing was checked, because there is no GPU" in done.stderr and "Traceback" not in done.stderr
