"""The workload tables, and the options and devices that the scripts share."""

import argparse
import csv
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import lstm_triton
from lstm_triton.measure.workload import Workload

HERE = Path(__file__).parent
HEADLINE, FEATURES = HERE / "workloads.csv", HERE / "features.csv"


def _workload(row: dict[str, str]) -> Workload:
    kind, _, detail = row["sequences"].partition(":")
    options: dict[str, Any] = {name: int(row[name]) for name in ("steps", "batch", "input", "hidden", "layers")}
    if shortest := re.search(r"(\d+)\.\.", detail):
        options["shortest"] = int(shortest[1])
    if rate := re.search(r"([\d.]+)%", detail):
        options["reset_rate"] = float(rate[1]) / 100
    options |= {"bidirectional": row["bidirectional"] == "yes", "inference_only": "inference only" in detail}
    return Workload(row["name"], row["cell"], dtype=row["dtype"], sequences=kind, **options)


def read(table: Path) -> list[Workload]:
    with table.open(encoding="utf-8-sig", newline="") as file:
        return [_workload(row) for row in csv.DictReader(file)]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    names = [each.name for each in read(HEADLINE) + read(FEATURES)]
    result.add_argument("--rows", nargs="+", choices=names, metavar="NAME", help="only these rows (default: all)")
    return result


def chosen(names: Sequence[str] | None) -> list[Workload]:
    return [each for each in read(HEADLINE) + read(FEATURES) if not names or each.name in names]


def add_rehearsal(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rehearse", action="store_true", help="run tiny shapes on the simulator: the times mean nothing"
    )


def shrunk(workload: Workload) -> Workload:
    """Small enough for the simulator. A layer that several blocks share stays one."""
    hidden = 136 if workload.hidden > 128 else 24
    return replace(
        workload, steps=min(workload.steps, 2), batch=3, input=8, hidden=hidden, layers=min(workload.layers, 2)
    )


def simulated() -> AbstractContextManager[None]:
    sys.path.append(str(HERE.parent / "tests"))
    import_module("ptxsim").install()
    return lstm_triton.use_backend("triton")


def open_device(rehearse: bool) -> tuple[torch.device, AbstractContextManager[None]]:
    if rehearse:
        return torch.device("cpu"), simulated()
    if not torch.cuda.is_available():
        raise SystemExit("this needs a CUDA GPU; --rehearse tries the script without one")
    return torch.device("cuda"), nullcontext()


def in_parallel(function: Callable[[Any], Any], jobs: Sequence[Any]) -> list[Any]:
    """For filling Triton's cache on every core. Each process opens a CUDA context of its own."""
    workers = min(len(jobs), os.cpu_count() or 1, 16)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, jobs))
