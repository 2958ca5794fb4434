"""Whole models: the language model, the commands, and several processes."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from support import DEVICE, sized

import lstm_triton
from lstm_triton.cli import bench, main, train
from lstm_triton.cli.language_model import HELD_OUT_BYTES, ByteModel, fit, held_out_loss
from lstm_triton.measure import peers
from lstm_triton.measure.contenders import contenders

ROOT = Path(__file__).parents[1]
SMALL = ["--steps", "3", "--hidden", "8", "--batch", "2"]


@pytest.mark.parametrize("hidden, steps", sized([(32, 30), (136, 8)], [(128, 100), (256, 100)]))
def test_the_loss_falls_and_tracks_torch_nn(hidden, steps, launches):
    text, curves = torch.tensor(list(topics["assignment"].encode()), device=DEVICE), []
    for layer in (lstm_triton.LSTM, torch.nn.LSTM):
        torch.manual_seed(0)
        curves.append(fit(ByteModel(layer, hidden, 1).to(DEVICE), text, steps, 8, sized(8, 64), 0, None).losses)
    assert launches == ["resident_forward", "resident_backward"] * steps
    assert curves[0][-1] < 0.7 * curves[0][0]
    assert curves[0] == pytest.approx(curves[1], rel=sized(2e-3, 2e-2))


def test_train_learns_real_text_through_the_resident_kernels(launches, tmp_path, capsys):
    (file := tmp_path / "text.txt").write_text(topics["assignment"], encoding="utf-8")
    losses = []
    for steps in (1, 200):
        launches.clear()
        main(["train", str(file), *f"--steps {steps} --hidden 32 --batch 8 --length 8 --sample 5".split()])
        out = capsys.readouterr().out
        assert "path: resident" in out and launches.count("resident_backward") == steps
        losses.append(float(re.search(r"held-out loss (\S+)", out)[1]))
    counts = torch.tensor(list(file.read_bytes())).bincount()
    without_context = torch.special.entr(counts / counts.sum()).sum().item()
    assert losses[0] > 5 and losses[1] < without_context - 0.2


@pytest.mark.parametrize("batch, length", [(1, 4096), (32, 64), (3, 50_000)])
def test_the_held_out_loss_is_bounded_in_memory_and_time(batch, length):
    seen = []

    def uniform(tokens):
        seen.append(tokens.numel())
        return (torch.zeros(256).expand(*tokens.shape, 256),)

    loss = held_out_loss(uniform, torch.zeros(2_500_000, dtype=torch.uint8), batch, length)
    assert loss == pytest.approx(5.545, abs=1e-2)
    assert max(seen) <= batch * length and sum(seen) == max(HELD_OUT_BYTES, length)


def test_train_compares_with_torch_nn(capsys):
    main(["train", "--compare", "--steps", "30", "--hidden", "32"])
    out, progress = capsys.readouterr()
    ours, theirs = map(float, re.findall(r"held-out loss (\S+) nats/byte, [\d,]+ tokens/s", out))
    assert ours == pytest.approx(theirs, rel=1e-2) and ours < 3.5
    assert f"path: {sized('aten', 'resident')}" in out and len(out.split("sample:")[1]) > 100 and "30/30" in progress


@pytest.mark.parametrize(
    "content", [b"abcd", bytes(range(256)) * 9, "żółć\r\n".encode("utf-16") * 50], ids=["tiny", "binary", "utf-16"]
)
def test_train_takes_any_file(content, tmp_path, capsys):
    (file := tmp_path / "my text.txt").write_bytes(content)
    main(["train", str(file), *SMALL])
    out = capsys.readouterr().out
    assert re.search(r"held-out loss \d", out) and "\x1b" not in out


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["train", "missing.txt"], "cannot read missing.txt: No such file"),
        (["train", "."], "cannot read ."),
        (["train", os.devnull], "has 0 bytes"),
        (["train", "--steps", "0"], "above zero"),
        (["bench", "--sequences", "reset", "--bidirectional"], "reset cannot be bidirectional"),
        (["bench", "--cell", "GRUCell", "--layers", "2"], "single step"),
        (["bench", "--cell", "GRUCell", "--sweep", "steps=1,2"], "no steps to sweep"),
        (["bench", "--sweep", "projection=0,256"], "the projection, 256, must be smaller"),
        (["bench", "--projection", "256"], "must be smaller than the hidden size"),
        (["bench", "--cell", "GRU", "--projection", "8"], "only an LSTM has a projection"),
        (["bench", "--dtype", "float16", "--autocast", "float16"], "apply to float32"),
        (["bench", "--no-tf32", "--autocast", "float16"], "not allowed with"),
        (["bench", "--sweep", "width=1,2"], "must start with steps="),
        (["bench", "--sweep", "hidden=8,"], "whole number above zero"),
        (["bench", "--sweep", "hidden=8,10000000"], "hidden=10000000 would need"),
        (["bench", "--workloads", "nothing"], "invalid choice"),
        (["bench", "--workloads", "--hidden", "8"], "--hidden does not go with --workloads"),
        (["bench", "--json", "missing/r.json"], "cannot write missing/r.json"),
        (["bench", "--chart", "chart.txt"], "must end in .png"),
        (["train", "--seed", str(2**64)], "--seed: must be a whole number from"),
        (["train", "--steps", "9" * 25], "up to 2,147,483,647"),
        (["train", "--layers", "1000000"], "up to 1,000"),
        (["train", "--hidden", "10000000"], "GiB of memory"),
        (["bench", "--hidden", "10000000"], "GiB of memory"),
        (["bench", "--steps", "2000000000", "--batch", "1000"], "GiB of memory"),
        (["bench", "--batch", "2000000000"], "GiB of memory"),
    ],
)
def test_mistakes_get_one_line(arguments, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and message in line


def test_the_largest_seed_and_a_length_beyond_the_file(tmp_path, capsys):
    (file := tmp_path / "text.txt").write_text("a short text " * 9)
    main(["train", str(file), *SMALL, "--seed", str(2**64 - 1), "--length", "2000000000"])
    assert re.search(r"held-out loss \d", capsys.readouterr().out)


def raising(error):
    def fail(*args):
        raise error

    return fail


@pytest.mark.parametrize(
    "failure",
    [
        lambda *args: torch.empty(2**60, dtype=torch.uint8),
        lambda *args: torch.empty(2**40, 2**40),
        raising(MemoryError()),
        raising(torch.OutOfMemoryError("Tried to allocate")),
        raising(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")),
    ],
)
def test_running_out_of_memory_gets_one_line(failure, monkeypatch, capsys):
    monkeypatch.setattr(train, "fit", failure)
    monkeypatch.setattr(bench, "compare", failure)
    for command in ("train", "bench"):
        with pytest.raises(SystemExit) as stop:
            main([command])
        assert stop.value.code == 1 and capsys.readouterr().err == "lstm-triton: out of memory: try smaller sizes\n"


def test_other_errors_keep_their_traceback(monkeypatch):
    monkeypatch.setattr(bench, "compare", raising(RuntimeError("a bug")))
    with pytest.raises(RuntimeError, match="a bug"):
        main(["bench"])


@pytest.mark.parametrize("status, message", [(130, "interrupted"), (141, "stopped, because the output was closed")])
def test_ctrl_c_and_a_closed_pipe_get_one_line(status, message):
    def take_ctrl_c():  # a shell's background job inherits "ignore"
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [sys.executable, "-m", "lstm_triton", "train", "--steps", "1000000", "--hidden", "8"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, preexec_fn=take_ctrl_c, **pipes) as process:
        try:
            if status == 130:
                next(line for line in process.stderr if "loss=" in line)  # training is under way
                process.send_signal(signal.SIGINT)
            else:
                process.stdout.close()
            assert process.wait(120) == status
        finally:
            process.kill()
        errors = process.stderr.read()
    assert errors.splitlines()[-1] == f"lstm-triton: {message}" and "Traceback" not in errors


def test_bench_checks_then_times(capsys):
    main(["bench", "--steps", "4", "--batch", "2", "--input", "3", "--hidden", "8", "--sequences", "reset"])
    out = capsys.readouterr().out
    assert "largest error against float64" in out and re.search(r"Python loop +[\d.]+ ms", out)


TINY_BENCH = ["bench", "--steps", "4", "--batch", "2", "--input", "3", "--hidden", "8"]


@pytest.fixture
def in_this_process(monkeypatch):
    """With a GPU, several rows go to a child process."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_bench_sweeps_a_size_into_json_and_a_chart(tmp_path, capsys):
    files = ["--json", str(tmp_path / "r.json"), "--chart", str(tmp_path / "c.png")]
    main([*TINY_BENCH, "--sweep", "hidden=8,12", "--projection", "4", "--no-tf32", *files])
    out, found = capsys.readouterr().out, json.loads((tmp_path / "r.json").read_text())
    assert f"torch {torch.__version__}" in out.splitlines()[0] and found["versions"]["torch"] == torch.__version__
    assert "H=12 P=4 exact float32" in out and "geometric mean of 2 rows" in out
    assert [(row["workload"]["hidden"], row["limit"]) for row in found["rows"]] == [(8, 2e-5), (12, 2e-5)]
    assert all(row["training"]["torch.nn"]["median"] > 0 for row in found["rows"])
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


def test_bench_runs_rows_of_the_table_and_survives_one_that_fails(in_this_process, monkeypatch, capsys):
    compare = bench.compare
    monkeypatch.setattr(bench, "compare", lambda w, *args: compare(w, *args, 2) if w.inference_only else 1 / 0)
    with pytest.raises(SystemExit, match=r"not timed: forecasting$"):
        main(["bench", "--workloads", "forecasting", "rl_rollout"])
    out = capsys.readouterr().out
    assert "forecasting  FAILED: ZeroDivisionError" in out and re.search(r"rl_rollout +aten +\d", out)


def test_bench_under_autocast(capsys):
    main([*TINY_BENCH, "--autocast", "float16"])
    assert re.search(r"path: \w+ \(float16\).*limit 4e-03.*torch.nn +[\d.]+ ms", capsys.readouterr().out, re.S)


def test_bench_times_the_peers_that_are_installed(in_this_process, monkeypatch, capsys):
    monkeypatch.setattr(peers, "LIBRARIES", ("no_such_library",))
    with pytest.raises(SystemExit):
        main([*TINY_BENCH, "--peers"])
    assert "pip install no_such_library" in capsys.readouterr().err
    monkeypatch.setattr(peers, "LIBRARIES", ("torch",))
    monkeypatch.setattr(peers, "installed_peers", lambda *args: {"a peer": lambda: contenders(*args)["torch.nn"]})
    main([*TINY_BENCH, "--peers"])
    assert re.search(r"a peer +[\d.]+ ms", capsys.readouterr().out)


@pytest.mark.parametrize("cell, dtype", [("GRU", "bfloat16"), ("RNN", "float32"), ("LSTM", "float16")])
def test_train_takes_a_cell_and_a_dtype(cell, dtype, capsys):
    main(["train", "--cell", cell, "--dtype", dtype, *"--compare --steps 30 --hidden 32 --batch 8 --length 16".split()])
    out = capsys.readouterr().out
    ours, theirs = map(float, re.findall(rf"\.{cell} +held-out loss (\S+)", out))
    assert ours == pytest.approx(theirs, rel=2e-2) and ours < 3.5 and f"({dtype}" in out


def torchrun(*arguments):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_train_under_torchrun():
    assert torchrun("-m", "lstm_triton", "train", *SMALL).count("held-out loss") == 1


def test_ddp_and_fsdp2():
    assert torchrun(str(ROOT / "tests" / "two_processes.py")).count("matches one process") == 4
