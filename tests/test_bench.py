"""The benchmark scripts, rehearsed on the simulator."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import ON_GPU

from bench import rows
from bench.floors import floor_milliseconds
from bench.summary import summarize
from lstm_triton import reference
from lstm_triton.measure.accuracy import relative_error
from lstm_triton.measure.comparison import compare
from lstm_triton.measure.contenders import OURS, TORCH, TORCH_LOOP, contenders
from lstm_triton.measure.workload import Workload

CPU = torch.device("cpu")
TINY = Workload("tiny", "LSTM", steps=6, batch=4, input=3, hidden=8)
rehearsal = pytest.mark.skipif(ON_GPU, reason="with a GPU, run the script itself")


def script(name, *arguments):
    command = [sys.executable, "-m", f"bench.{name}", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_the_tables_are_read():
    table = {each.name: each for each in rows.read(rows.HEADLINE)}
    assert len(table) == 15 and table["rl_rollout"].inference_only and table["rl_policy"].reset_rate == 0.02
    assert table["tagger"] == Workload("tagger", "LSTM", 60, 32, 256, 256, 1, True, "float32", "packed", shortest=5)


def test_a_cell_is_held_to_exact_float32():
    assert (TINY.tolerance, replace(TINY, cell="LSTMCell").tolerance) == (2e-3, 2e-5)


def test_floor():
    ceilings = {"bytes_per_second": 1e30, "operations_per_second": 1e3}
    assert floor_milliseconds(TINY, ceilings) == pytest.approx(3 * 2 * 24 * 32 * 11)


def test_the_loop_does_the_same_work_as_reset():
    found = contenders(replace(TINY, sequences="reset", reset_rate=0.3), CPU)
    assert relative_error(found[TORCH_LOOP].inference()(), found[OURS].inference()()) < 1e-6
    assert relative_error(found[TORCH].inference()(), found[OURS].inference()()) > 0.1


def test_wrong_results_are_not_timed(monkeypatch):
    def wrong_in_float32(x, state, w):
        return reference.lstm_step(x * (1.1 if x.dtype == torch.float32 else 1), state, w)

    monkeypatch.setitem(reference.STEPS, "lstm", wrong_in_float32)
    result = compare(replace(TINY, sequences="lengths"), CPU)
    assert not result.correct and not result.training and not result.inference


def test_a_peer_that_fails_is_reported():
    result = compare(TINY, CPU, {"broken": lambda: 1 / 0}, rounds=2)
    assert result.skipped == {"broken": "ZeroDivisionError: division by zero"} and set(result.training) == {OURS, TORCH}


@rehearsal
def test_run_summary_and_chart(tmp_path):
    out = script(
        "run",
        "--rehearse",
        "--rows",
        "forecasting",
        "rl_policy",
        "rl_rollout",
        "gru_cell",
        "--output",
        tmp_path / "r.json",
    )
    results = json.loads((tmp_path / "r.json").read_text())
    assert [row["path"].split()[0] for row in results["rows"]] == ["resident", "resident", "stepwise", "stepwise"]
    assert results["versions"]["torch"] == torch.__version__ and "MISSED speed-up, geometric mean of 3 rows" in out
    for row, ratio in zip(results["rows"], (2, 8, 4, 100), strict=True):
        timings = row["training"] or row["inference"]
        timings[TORCH]["median"] = ratio * timings[OURS]["median"]
    assert "met    speed-up, geometric mean of 3 rows: 4.00" in summarize(results)
    script("chart", tmp_path / "r.json", "--output", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").stat().st_size > 10_000


@rehearsal
def test_every_variant_of_the_sweep_is_right(tmp_path):
    script("sweep", "--rehearse", "--rows", "bfloat16", "forecasting", "--output", tmp_path / "sweep.json")
    variants = {entry["variant"] for entry in json.loads((tmp_path / "sweep.json").read_text())}
    assert {"default", "no prefetch", "8 samples", "64 units", "2 tiles", "packed exchange"} <= variants


@rehearsal
def test_the_gpu_check():
    assert script("check_gpu", "--rehearse").count(" s  passed") == 3


@rehearsal
def test_counts():
    assert "rl_rollout: 1 launches, 1 ours" in script("counts", "--rows", "rl_rollout")
