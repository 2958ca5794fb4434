"""The cost of a first call, and of ten times the steps or the batch."""

import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace

import torch

from lstm_triton.measure.contenders import OURS, contenders
from lstm_triton.measure.timing import peak_bytes, seconds_for, time_alternately
from lstm_triton.measure.workload import Workload

from . import rows

BASE = Workload("scaling", "LSTM", steps=100, batch=100, input=256, hidden=256)


def growth(base: Workload, device: torch.device, rounds: int) -> dict[str, dict[str, float]]:
    shapes = {
        "base": base,
        "steps": replace(base, steps=10 * base.steps),
        "batch": replace(base, batch=10 * base.batch),
    }
    steps = {name: contenders(shape, device)[OURS].training() for name, shape in shapes.items()}
    costs = {"time": {name: timing.median for name, timing in time_alternately(steps, device, rounds).items()}}
    if device.type == "cuda":
        costs["memory"] = {name: peak_bytes(step) for name, step in steps.items()}
    return {name: {kind: cost[name] / cost["base"] for kind, cost in costs.items()} for name in ("steps", "batch")}


def first_call_seconds(rehearse: bool) -> float:
    """Forward and backward, in a new process with an empty Triton cache."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "bench.scaling", *["--rehearse"] * rehearse]
        environment = os.environ | {"TRITON_CACHE_DIR": cache}
        return float(subprocess.check_output(command, cwd=rows.HERE.parent, env=environment, text=True, timeout=300))


if __name__ == "__main__":
    rehearsing = "--rehearse" in sys.argv
    where = rows.device_for(rehearsing)
    with rows.simulated() if rehearsing else nullcontext():
        ours = contenders(rows.shrunk(BASE) if rehearsing else BASE, where)[OURS]
        print(seconds_for(lambda: ours.module(*ours.args)[0].sum().backward(), where))
