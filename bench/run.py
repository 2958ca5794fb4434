"""Check every row against float64, time it beside torch.nn, and write bench/results/<gpu>.json."""

import json
import platform
import re
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import triton

import lstm_triton
from lstm_triton.cli.bench import report
from lstm_triton.measure.comparison import compare
from lstm_triton.measure.contenders import OURS, OURS_PLAIN, contenders
from lstm_triton.measure.timing import ROUNDS
from lstm_triton.measure.workload import Workload

from . import rows, scaling
from .floors import floor_milliseconds, measure_ceilings
from .peers import peers
from .summary import summarize

RESULTS = rows.HERE / "results"


def _compile(workload: Workload) -> None:
    found = contenders(replace(workload, steps=min(workload.steps, 2)), torch.device("cuda"))
    found[OURS].evaluate()
    for name in found.keys() & {OURS, OURS_PLAIN}:
        found[name].training()()
        found[name].inference()()


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=rows.HERE, capture_output=True, text=True).stdout.strip() or "unknown"


def _versions() -> dict[str, Any]:
    return {
        "lstm_triton": lstm_triton.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
    }


def main() -> None:
    parser = rows.parser(__doc__)
    rows.add_rehearsal(parser)
    parser.add_argument(
        "--peers", action="store_true", help="also time FlashRNN and TorchRL, which compile for minutes"
    )
    parser.add_argument("--output", type=Path, help="where to write (default: bench/results, for a whole run on a GPU)")
    parser.add_argument("--commit", help="what to record, in a copy of the tree without git")
    args = parser.parse_args()
    (device, backend), workloads = rows.open_device(args.rehearse), rows.chosen(args.rows)
    gpu, rounds = ("simulator", 2) if args.rehearse else (torch.cuda.get_device_name(), ROUNDS)
    output = args.output
    if not (output or args.rows or args.rehearse):
        output = RESULTS / f"{re.sub('[^a-z0-9]+', '-', gpu.lower())}.json"
    headline = {each.name for each in rows.read(rows.HEADLINE)}
    results: dict[str, Any] = {"gpu": gpu, "commit": args.commit or _commit(), "versions": _versions(), "rows": []}

    def save() -> None:
        """After every row, so that a crash or a time limit loses little."""
        if output:
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_text(json.dumps(results, indent=1) + "\n")

    if not args.rehearse:
        rows.in_parallel(_compile, workloads)
    with backend:
        results["ceilings"] = ceilings = measure_ceilings(device, 64 if args.rehearse else 8192)
        for workload in map(rows.shrunk, workloads) if args.rehearse else workloads:
            result = compare(workload, device, peers(workload, device) if args.peers else None, rounds)
            print(f"\n{workload.name}: {workload.describe()}\n{report(result)}", flush=True)
            facts = {
                "workload": asdict(workload),
                "headline": workload.name in headline,
                "floor": floor_milliseconds(workload, ceilings),
            }
            results["rows"].append(facts | asdict(result))
            save()
            torch.cuda.empty_cache()
        if not args.rows:
            results["growth"] = scaling.growth(
                rows.shrunk(scaling.BASE) if args.rehearse else scaling.BASE, device, rounds
            )
            results["first_call_seconds"] = scaling.first_call_seconds(args.rehearse)
            save()
    print(f"\n{summarize(results)}")
    if not all(row["inference"] for row in results["rows"]):
        sys.exit("some rows gave wrong results")


if __name__ == "__main__":
    main()
