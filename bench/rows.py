"""The options and devices that the scripts share."""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import lstm_triton
from lstm_triton.kernels.plan import MOST_SMALL_ROWS
from lstm_triton.measure.tables import FEATURES, HEADLINE, chosen, read  # noqa: F401  (for the scripts)
from lstm_triton.measure.workers import Workers, usable_cores
from lstm_triton.measure.workload import Workload

HERE = Path(__file__).parent


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    names = [each.name for each in chosen(None)]
    result.add_argument("--rows", nargs="+", choices=names, metavar="NAME", help="only these rows (default: all)")
    return result


def add_rehearsal(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rehearse", action="store_true", help="run tiny shapes on the simulator: the times mean nothing"
    )


def shrunk(workload: Workload) -> Workload:
    """Small enough for the simulator. A layer that several blocks share stays one, and a projection stays unfolded."""
    w = workload
    widths: dict[str, Any] = {"input": 8, "hidden": 136 if w.hidden > 128 else 24, "projection": min(w.projection, 16)}
    return replace(w, steps=min(w.steps, 2), batch=3, layers=min(w.layers, 2), **widths)


def install_simulator(**options: Any) -> Any:
    """Returns its driver."""
    sys.path.append(str(HERE.parent / "tests"))
    return import_module("ptxsim").install(**options)


def simulated() -> AbstractContextManager[None]:
    install_simulator()
    return lstm_triton.use_backend("triton")


def device_for(rehearse: bool) -> torch.device:
    if not rehearse and not torch.cuda.is_available():
        raise SystemExit("this needs a CUDA GPU; --rehearse tries the script without one")
    return torch.device("cpu" if rehearse else "cuda")


def worker(rehearse: bool, deadline: float) -> Workers:
    """One process at a time, so that nothing else uses the GPU while it is timed."""
    return Workers(1, deadline, simulated if rehearse else nullcontext)


def shortened(workload: Workload) -> Workload:
    """Fewer steps, on the same kernels."""
    return replace(workload, steps=min(workload.steps, MOST_SMALL_ROWS // workload.batch + 2))


def compile_ahead(function: Callable[[Any], Any], jobs: Sequence[Any], deadline: float) -> None:
    """Fills Triton's cache on every core, in at most a third of the time left. What fails here fails again later."""
    now = time.monotonic()
    with Workers(min(usable_cores(), 16), now + (deadline - now) / 3) as workers:
        done = sum(not outcome.failure for outcome in workers.run(function, jobs, 120))
    print(f"compiled {done} of {len(jobs)} ahead, in {time.monotonic() - now:.0f} s", flush=True)
