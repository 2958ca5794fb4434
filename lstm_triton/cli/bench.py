"""Check and time one shape, a sweep over a size, or the table of workloads, beside torch.nn."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

import torch

from ..measure import peers, results
from ..measure.comparison import Comparison, compare, measure_row
from ..measure.contenders import OURS
from ..measure.timing import ROUNDS
from ..measure.versions import versions, versions_line
from ..measure.workers import Outcome, Workers, in_this_process
from ..measure.workload import Workload
from . import shapes
from .memory import require_host_memory
from .options import UsageError

ROW_SECONDS, ROW_SECONDS_WITH_PEERS = 120, 400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes.add_arguments(parser)
    parser.add_argument("--peers", action="store_true", help="also time FlashRNN and TorchRL, if they are installed")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every time and error to this file")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the speed-ups; needs matplotlib")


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


def report_row(outcome: Outcome) -> str:
    lines = [outcome.value and report(outcome.value), outcome.failure and f"FAILED: {outcome.failure}"]
    return "\n".join([f"\n{outcome.job.name}: {outcome.job.describe()}", *filter(None, lines)])


def _host_bytes(w: Workload, device: torch.device) -> int:
    """Roughly. For a GPU, the host only draws the numbers. A CPU also holds copies, gradients and the float64 check."""
    rows, width = (1 if w.is_cell else w.steps) * w.batch, w.hidden * (1 + w.bidirectional)
    if device.type == "cuda":
        return 4 * (w.weight_count + rows * (w.input + width))
    return 48 * w.weight_count + rows * (32 * w.input + 96 * w.layers * width)


def _check_options(args: argparse.Namespace) -> None:
    """Before minutes of timing, not after them."""
    for path in filter(None, (args.json, args.chart)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"cannot write {path}")
    if args.chart and args.chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--chart must end in .png, .svg or .pdf, got {args.chart}")
    if args.chart and not find_spec("matplotlib"):
        raise UsageError("--chart needs matplotlib: pip install matplotlib")
    if args.peers and not any(map(find_spec, peers.LIBRARIES)):
        raise UsageError(f"--peers needs a peer: pip install {' '.join(peers.LIBRARIES)}")


def _outcomes(workloads: list[Workload], device: torch.device, with_peers: bool) -> Iterator[Outcome]:
    def here(workload: Workload) -> Comparison:
        return compare(workload, device, peers.installed_peers(workload, device) if with_peers else None)

    if len(workloads) == 1 and not with_peers:
        yield Outcome(workloads[0], here(workloads[0]))
    elif device.type != "cuda":
        yield from in_this_process(here, workloads)
    else:  # a fault, a failed capture or a peer's crash poisons its process, and must not spoil the other rows
        task = partial(measure_row, device=device, with_peers=with_peers, rounds=ROUNDS)
        with Workers(1) as worker:
            yield from worker.run(task, workloads, ROW_SECONDS_WITH_PEERS if with_peers else ROW_SECONDS)


def _summarize(rows: list[results.Row]) -> str:
    lines = ["", results.table(rows)]
    if speedups := [results.speedup(row) for row in rows if results.is_timed(row) and row["training"]]:
        lines.append(f"training speed-up, geometric mean of {len(speedups)} rows: {geometric_mean(speedups):.2f}")
    return "\n".join(lines)


def run(args: argparse.Namespace) -> None:
    workloads, device = shapes.workloads(args), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    _check_options(args)
    for each in workloads:
        require_host_memory(_host_bytes(each, device), "these sizes" if len(workloads) == 1 else each.name)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(versions_line(), f"device: {name}", sep="\n", flush=True)
    rows = []
    for outcome in _outcomes(workloads, device, args.peers):
        print(report_row(outcome), flush=True)
        if args.peers and not peers.installed_peers(outcome.job, device):
            print("no installed peer has such a layer")
        rows.append(results.make_row(outcome))
        if args.json:  # after every row, so that an interrupted run keeps what it has
            found = {"gpu": name, "versions": versions(), "peers": args.peers, "rows": rows}
            args.json.write_text(json.dumps(found, indent=1) + "\n")
    if len(rows) > 1:
        print(_summarize(rows))
    if args.chart and (timed := list(filter(results.is_timed, rows))):
        from ..measure.chart import save_chart

        save_chart(timed, name if args.workloads is not None else f"{name}\n{shapes.title(args)}", args.chart)
    if untimed := [row["workload"]["name"] for row in rows if not results.is_timed(row)]:
        sys.exit(f"wrong or failed, and so not timed: {', '.join(untimed)}")
