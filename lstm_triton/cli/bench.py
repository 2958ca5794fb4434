"""Check and time one shape beside torch.nn."""

import argparse
import sys

import torch

from ..measure.comparison import Comparison, compare
from ..measure.contenders import OURS, TORCH
from ..measure.workload import CELL_NAMES, DTYPE_NAMES, Workload
from .options import UsageError, add_sizes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cell", choices=CELL_NAMES, default="LSTM", help="the module (default LSTM)")
    add_sizes(
        parser,
        steps=(50, "time steps"),
        batch=(32, "sequences"),
        input=(128, "input features"),
        hidden=(256, "hidden units"),
        layers=(1, "stacked layers"),
    )
    parser.add_argument("--bidirectional", action="store_true")
    parser.add_argument("--dtype", choices=DTYPE_NAMES, default="float32", help="(default float32)")
    parser.add_argument(
        "--sequences",
        choices=("full", "packed", "lengths", "reset"),
        default="full",
        help="ragged ones have lengths uniform in 1..steps; reset hits 2%% of steps (default full)",
    )


def report(result: Comparison) -> str:
    errors = f"{result.errors[OURS]:.1e} (torch.nn {result.errors[TORCH]:.1e}, limit {result.limit:.0e})"
    lines = [f"path: {result.path}", f"largest error against float64: {errors}"]
    for title, timings in (("forward + backward", result.training), ("forward, no_grad", result.inference)):
        lines += [title] * bool(timings)
        for name, timing in timings.items():
            ratio = timings[TORCH].median / timing.median
            lines.append(
                f"  {name:<34}{timing.median:10.3f} ms  ({timing.low:.3f} to {timing.high:.3f})  {ratio:5.2f}x"
            )
    if result.memory:
        lines.append(
            "peak memory: " + ", ".join(f"{name} {size / 2**20:,.1f} MiB" for name, size in result.memory.items())
        )
    lines += [f"{name} did not run: {reason}" for name, reason in result.skipped.items()]
    return "\n".join(lines)


def run(args: argparse.Namespace) -> None:
    fields = {name: value for name, value in vars(args).items() if name in Workload.__dataclass_fields__}
    try:
        workload = Workload("bench", **fields)
    except ValueError as error:
        raise UsageError(str(error)) from None
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(
        f"{workload.describe()} on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}", flush=True
    )
    result = compare(workload, device)
    print(report(result))
    if not result.correct:
        sys.exit("the results are wrong, so they were not timed")
