"""The benchmark scripts, rehearsed on the simulator."""

import argparse
import copy
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import ON_GPU

import lstm_triton
from bench import chart, check_gpu, progress, rows, run
from bench.floors import floor_milliseconds
from bench.summary import summarize
from lstm_triton.cli.bench import report
from lstm_triton.definitions import lstm
from lstm_triton.measure import comparison
from lstm_triton.measure.chart import row_label
from lstm_triton.measure.comparison import IN_GRAPH, Judge, compare
from lstm_triton.measure.contenders import OURS, TORCH, TORCH_LOOP, Contender, contenders
from lstm_triton.measure.peers import Expected
from lstm_triton.measure.workers import Workers
from lstm_triton.measure.workload import Workload

ROOT, CPU = Path(__file__).parents[1], torch.device("cpu")
TINY = Workload("tiny", "LSTM", steps=6, batch=4, input=3, hidden=8)
RESET = replace(TINY, sequences="reset", reset_rate=0.3)
rehearsal = pytest.mark.skipif(ON_GPU, reason="with a GPU, run the script itself")


def script(name, *arguments, status=0):
    command = [sys.executable, "-m", f"bench.{name}", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def ends_soon(pid):
    for _ in range(200):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.05)
    return False


def test_the_tables_are_read():
    table = {each.name: each for each in rows.read(rows.HEADLINE)}
    assert len(table) == 15 and table["rl_rollout"].inference_only and table["rl_policy"].reset_rate == 0.02
    assert table["tagger"] == Workload("tagger", "LSTM", 60, 32, 256, 256, 1, True, "float32", "packed", shortest=5)


def test_floor():
    ceilings = {"bytes_per_second": 1e30, "operations_per_second": 1e3}
    assert floor_milliseconds(TINY, ceilings) == pytest.approx(3 * 2 * 24 * 32 * 11)


def test_float32_on_the_cpu_is_held_to_float32():
    assert compare(TINY, CPU, rounds=2).limit == 2e-5


def test_inference_is_timed_in_eval_mode_and_training_in_training_mode():
    seen = set()

    def record(module, args):
        if isinstance(module, torch.nn.RNNBase):
            seen.add((isinstance(module, lstm_triton.LSTM), module.training, torch.is_grad_enabled()))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        compare(replace(RESET, layers=2), CPU, rounds=2)
    assert seen == {(ours, mode, mode) for ours in (True, False) for mode in (True, False)}


def test_with_resets_only_the_loop_does_the_same_work_and_the_labels_say_so():
    result = compare(replace(RESET, layers=2), CPU, rounds=2)
    stock = {name for name in result.training if name.startswith(TORCH)}
    assert stock == {TORCH_LOOP, "torch.nn, no resets", "torch.nn, layer by layer, no resets"}
    assert not result.wrong and result.baseline in result.inference and "torch.nn, no resets" in report(result)
    found = contenders(RESET, CPU)
    assert found[TORCH_LOOP].same_as is found[OURS]
    as_if_reset = replace(found[result.baseline], same_as=found[OURS])
    assert Judge(2e-5, training=False)(as_if_reset, as_if_reset.inference())[0] > 0.1


@pytest.mark.parametrize("training", [True, False])
def test_a_fault_in_either_timed_step_at_its_last_time_step_is_caught(training, monkeypatch):
    forward = lstm_triton.LSTM.forward

    def wrong_at_step_260(self, *args):
        y, state = forward(self, *args)
        return torch.cat([y[:259], y[259:] * (1 + (torch.is_grad_enabled() == training))]), state

    monkeypatch.setattr(lstm_triton.LSTM, "forward", wrong_at_step_260)
    result = compare(replace(TINY, steps=260), CPU)
    assert not result.correct and not result.training and not result.inference


def test_wrong_results_are_not_timed(monkeypatch):
    def wrong_in_float32(x, state, w):
        return lstm.equations(x * (1.1 if x.dtype == torch.float32 else 1), state, w)

    monkeypatch.setattr(lstm.LSTM, "equations", wrong_in_float32)
    result = compare(replace(TINY, sequences="lengths"), CPU)
    assert not result.correct and not result.training and not result.inference


@pytest.mark.parametrize("workload", [TINY, RESET], ids=["full", "reset"])
def test_a_peer_that_fails_or_is_wrong_is_reported_and_not_timed(workload):
    def peer(scale):
        stock, inputs = workload.stock_module(CPU), workload.inputs(CPU)
        args = (inputs.padded.transpose(0, 1), inputs.reset.t())[: 1 + (workload is RESET)]
        theirs = Expected(stock)
        theirs.stock.weight_hh_l0.data *= scale
        return Contender(theirs, args, same_as=Contender(Expected(stock), args))

    result = compare(workload, CPU, {"broken": lambda: 1 / 0, "off": lambda: peer(1.1), "right": lambda: peer(1)}, 2)
    assert result.skipped == {"broken": "ZeroDivisionError: division by zero"} and list(result.wrong) == ["off"]
    assert result.correct and {"broken", "off", "right"} & set(result.training) == {"right"}
    assert "off is wrong, and was not timed" in report(result)


def test_a_failed_capture_keeps_the_other_times(monkeypatch):
    captures = iter([lambda step: step, lambda step: 1 / 0])
    monkeypatch.setattr(comparison, "can_capture", lambda *args: True)
    monkeypatch.setattr(comparison, "graphed", lambda step: next(captures)(step))
    result = compare(TINY, CPU, rounds=2)
    assert set(result.training) == {OURS, TORCH, TORCH + IN_GRAPH} and list(result.skipped) == [OURS + IN_GRAPH]


def misbehave(how):
    yield os.getpid()
    if how == "raise":
        raise torch.OutOfMemoryError("no room\nand a second line")
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "hang":
        yield subprocess.Popen(["sleep", "600"]).pid
        time.sleep(600)


def test_workers_outlive_exceptions_deaths_and_hangs():
    with Workers(1) as workers:
        well, raised, died, again = workers.run(misbehave, ["well", "raise", "die", "well"], 120)
        (hung,) = workers.run(misbehave, ["hang"], 1)
    assert [each.failure for each in (well, raised, died, again, hung)] == [
        "",
        "OutOfMemoryError: no room",
        "its process died with status -9",
        "",
        "still running after 1 s",
    ]
    assert well.value == raised.value != died.value != again.value, "a process is replaced only after a failure"
    assert ends_soon(again.value) and ends_soon(hung.value)


def test_workers_stop_at_the_deadline():
    with Workers(1, deadline := time.monotonic() + 0.5) as workers:
        assert not list(workers.run(misbehave, ["hang", "well"], 120))
    assert time.monotonic() < deadline + 5


def fail_on_forecasting(workload, **options):
    if workload.name == "forecasting":
        raise torch.OutOfMemoryError("no room")
    return run.measure_row(workload, **options)


@rehearsal
def test_run_survives_a_row_resumes_and_is_summarized(tmp_path, monkeypatch, capsys):
    file = tmp_path / "r.json"
    arguments = ["--rehearse", "--commit", "any", "--output", str(file), "--rows", "forecasting", "rl_rollout"]
    monkeypatch.setattr(sys, "argv", ["run", *arguments])
    monkeypatch.setattr(run, "measure_row", fail_on_forecasting)  # in this process only
    with pytest.raises(SystemExit) as stop:
        run.main()
    assert stop.value.code == 1 and "forecasting  FAILED: OutOfMemoryError" in capsys.readouterr().out
    rollout = json.loads(file.read_text())["rows"][1]

    out = script("run", *arguments, "rl_policy", "gru_cell", "--resume")
    results = json.loads(file.read_text())
    assert results["rows"][1] == rollout and results["versions"]["torch"] == torch.__version__
    assert [row["path"].startswith("resident") for row in results["rows"]] == [True, False, True, False]
    assert "MISSED training speed-up, geometric mean of 2 rows" in out and "(against torch.nn, no resets)" in out
    for row, ratio in zip(results["rows"], (2, 1000, 8, 100), strict=True):
        timings = row["training"] or row["inference"]
        timings[row["baseline"]]["median"] = ratio * timings[OURS]["median"]
    assert "met    training speed-up, geometric mean of 2 rows: 4.00" in summarize(results)
    assert "mean 4.00x over 2 training rows" in chart.title(results)
    assert "not in the mean" in row_label(rollout) and "no resets" in row_label(results["rows"][2])
    wrong = copy.deepcopy(results)
    wrong["rows"][0]["wrong"] = {OURS + IN_GRAPH: "result[0]: error 1"}
    assert "WRONG: result[0]" in summarize(wrong) and "mean of 1 rows: 8.00" in summarize(wrong)
    monkeypatch.setattr(sys, "argv", ["chart", str(file), "--output", str(tmp_path / "chart.png")])
    chart.main()
    assert (tmp_path / "chart.png").stat().st_size > 10_000


@rehearsal
@pytest.mark.parametrize("name", ["run", "sweep", "soak"])
def test_a_deadline_ends_a_script_as_unfinished(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--rehearse", "--deadline", "0.2"])
    with pytest.raises(SystemExit) as stop:
        pytest.importorskip(f"bench.{name}").main()
    assert stop.value.code == progress.UNFINISHED and "Add --resume" in capsys.readouterr().out


def test_results_of_another_commit_are_not_resumed(tmp_path):
    options = {"deadline": 1, "rehearse": True, "output": tmp_path / "r.json", "resume": True}
    progress.Progress(argparse.Namespace(commit="old", **options), "").save()
    with pytest.raises(SystemExit, match="differs from this run in commit"):
        progress.Progress(argparse.Namespace(commit="new", **options), "")


@rehearsal
def test_every_variant_of_the_sweep_is_right(tmp_path):
    script("sweep", "--rehearse", "--rows", "bfloat16", "forecasting", "--output", tmp_path / "sweep.json")
    variants = {entry["variant"] for entry in json.loads((tmp_path / "sweep.json").read_text())["variants"]}
    assert {"default", "8 samples", "no prefetch", "32 units, cluster"} <= variants


@rehearsal
def test_the_gpu_check(tmp_path):
    options = "--rehearse", "--commit", "any", "--output", tmp_path / "checks.json"
    assert "unfinished: cut by the deadline" in script("check_gpu", *options, "--deadline", 1, status=3)
    out = script("check_gpu", *options, "--resume")
    assert out.count(" s  passed") == 4 and out.count(" s  skipped") == 3


@pytest.mark.parametrize(
    "name, status, output, verdict",
    [
        ("huge", 0, "s\n1 skipped, 300 deselected in 3.10s\n", "skipped"),
        ("tests", 0, "..s\n2 passed, 1 skipped in 63.10s (0:01:03)\n", "passed, with 1 skipped"),
        ("tests", 1, "1 failed in 1.00s\n", "FAILED"),
        ("soak", 3, "", "unfinished"),
        ("check", 3, "", "FAILED"),
        ("training", 0, "path: aten\nheld-out loss 1.5\nheld-out loss 1.5\n", "FAILED"),
        ("training", 0, "path: resident\nheld-out loss nan\nheld-out loss 1.5\n", "FAILED"),
    ],
)
def test_verdicts(name, status, output, verdict):
    assert check_gpu.verdict(name, status, output).startswith(verdict)


@pytest.mark.parametrize("ending", ["SIGTERM", "time limit"])
def test_a_command_streams_and_leaves_nothing_behind(ending):
    command = ["sh", "-c", "(setsid sleep 600 & echo $!); sleep 600"]  # an orphan, in a session of its own
    code = f"""
from bench import commands
commands.take_charge_of_descendants()
assert commands.stream({command}, {600 if ending == "SIGTERM" else 1}, ".", {{}})[0] is None
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE) as runner:
        orphan = int(runner.stdout.readline())
        if ending == "SIGTERM":
            runner.terminate()
        assert runner.wait(30) == (143 if ending == "SIGTERM" else 0)
    assert ends_soon(orphan)


@rehearsal
def test_counts():
    assert "rl_rollout: 1 launches, 1 ours" in script("counts", "--rows", "rl_rollout")
