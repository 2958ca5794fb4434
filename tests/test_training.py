"""Whole models: the language model, the commands, and several processes."""

import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from support import DEVICE, sized

import lstm_triton
from lstm_triton.cli import main
from lstm_triton.cli.language_model import ByteModel, fit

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
    ],
)
def test_mistakes_get_one_line(arguments, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 2 and message in capsys.readouterr().err


def test_bench_checks_then_times(capsys):
    main(["bench", "--steps", "4", "--batch", "2", "--input", "3", "--hidden", "8", "--sequences", "reset"])
    out = capsys.readouterr().out
    assert "largest error against float64" in out and re.search(r"Python loop +[\d.]+ ms", out)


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
