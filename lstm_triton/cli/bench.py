"""Check and time one shape beside torch.nn."""

import argparse
import sys

import torch

from ..measure.comparison import Comparison, compare
from ..measure.contenders import OURS
from ..measure.workload import CELL_NAMES, DTYPE_NAMES, Workload
from .memory import require_host_memory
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
    baseline = result.baseline
    errors = f"{result.errors[OURS]:.1e} ({baseline}: {result.errors[baseline]:.1e}; limit {result.limit:.0e})"
    lines = [f"path: {result.path}", f"largest error against float64: {errors}"]
    for title, timings in (("forward + backward", result.training), ("forward, no_grad", result.inference)):
        lines += [title] * bool(timings)
        for name, timing in timings.items():
            ratio = timings[baseline].median / timing.median
            lines.append(
                f"  {name:<38}{timing.median:10.3f} ms  ({timing.low:.3f} to {timing.high:.3f})  {ratio:5.2f}x"
            )
    if result.memory:
        lines.append(
            "peak memory: " + ", ".join(f"{name} {size / 2**20:,.1f} MiB" for name, size in result.memory.items())
        )
    for name, fault in result.wrong.items():
        timed = name in result.training or name in result.inference
        lines.append(f"{name} is {'beyond the limit' if timed else 'wrong, and was not timed'}: {fault}")
    lines += [f"{name} did not run: {reason}" for name, reason in result.skipped.items()]
    return "\n".join(lines)


def _host_bytes(w: Workload, device: torch.device) -> int:
    """Roughly. For a GPU, the host only draws the numbers. A CPU also holds copies, gradients and the float64 check."""
    rows, width = (1 if w.is_cell else w.steps) * w.batch, w.hidden * (1 + w.bidirectional)
    if device.type == "cuda":
        return 4 * (w.weight_count + rows * (w.input + width))
    return 48 * w.weight_count + rows * (32 * w.input + 96 * w.layers * width)


def run(args: argparse.Namespace) -> None:
    fields = {name: value for name, value in vars(args).items() if name in Workload.__dataclass_fields__}
    try:
        workload = Workload("bench", **fields)
    except ValueError as error:
        raise UsageError(str(error)) from None
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    require_host_memory(_host_bytes(workload, device), "these sizes")
    print(
        f"{workload.describe()} on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}", flush=True
    )
    result = compare(workload, device)
    print(report(result))
    if not result.correct:
        sys.exit("the results are wrong, so they were not timed")
