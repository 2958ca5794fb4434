"""Check each kernel family, cell and dtype against float64 on this machine's GPU."""

import argparse
import sys
from functools import partial
from importlib import import_module

import torch

from .. import LSTM, explain, use_backend
from ..measure.cases import CASES, examine
from ..measure.versions import versions_line
from ..measure.workers import Outcome, Workers, in_this_process, one_line, usable_cores
from .options import whole_number

NO_GPU = 3  # the exit status: 1 is a fault, and 2 a usage error
MOST_JOBS = 4  # each holds a CUDA context, and a copy of PyTorch
CASE_SECONDS = 180  # only a hang takes this long


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [case.name for case in CASES]
    parser.add_argument("--only", nargs="+", choices=names, metavar="CASE", help=f"some of: {', '.join(names)}")
    parser.add_argument(
        "--jobs",
        type=whole_number(0, 64),
        metavar="N",
        help=f"processes that compile and check, or 0 for this one (default: one for each core, up to {MOST_JOBS})",
    )


def _kernel_device() -> torch.device:
    """The device of Triton's active driver. Raises if the kernels cannot run there."""
    device = import_module("triton").runtime.driver.active.get_active_torch_device()
    with use_backend("triton"):
        explain(LSTM(1, 1).to(device), torch.zeros(2, 1, 1, device=device))
    return device


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device}, through Triton's active driver: not a GPU"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"


def _report(outcome: Outcome) -> bool:
    """Prints a case's line, and returns whether it passed."""
    case, finding = outcome.job, outcome.value
    if outcome.failure:
        print(f"FAILED  {case.name:<22}{outcome.failure}", flush=True)
        return False
    facts = f"{case.name:<22}{finding.path:<10}{case.precision:<10}error {finding.error:.1e}, limit {finding.limit:.0e}"
    print(f"{'WRONG' if finding.faults else 'ok':<8}{facts}", *finding.faults[:3], sep="\n          ", flush=True)
    return not finding.faults


def run(args: argparse.Namespace) -> None:
    print(versions_line(), flush=True)
    try:
        device = _kernel_device()
    except Exception as error:
        reason = one_line(error) if torch.cuda.is_available() else "PyTorch sees no CUDA device"
        print(f"nothing was checked, because there is no GPU that the kernels can use: {reason}", file=sys.stderr)
        sys.exit(NO_GPU)
    print(f"device: {_describe(device)}", flush=True)
    cases, task = [case for case in CASES if not args.only or case.name in args.only], partial(examine, device=device)
    jobs = args.jobs
    if jobs is None:  # a driver other than CUDA's was installed in this process, and children would not have it
        jobs = min(usable_cores(), MOST_JOBS) if device.type == "cuda" else 0
    with Workers(jobs) as workers:
        outcomes = workers.run(task, cases, CASE_SECONDS) if jobs else in_this_process(task, cases)
        failed = [outcome.job.name for outcome in outcomes if not _report(outcome)]
    if failed:
        print(f"verdict: {len(failed)} of {len(cases)} cases FAILED: {', '.join(failed)}", flush=True)
        sys.exit(1)
    print(f"verdict: all {len(cases)} cases match float64")
