"""Check and time each row under other plans than its default, to see where the rules in kernels/plan.py are wrong."""

import json
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from lstm_triton import explain
from lstm_triton.kernels import device as kernel_device
from lstm_triton.kernels import plan as rules
from lstm_triton.kernels.plan import Plan, Resident
from lstm_triton.kernels.spec import CELLS
from lstm_triton.measure.comparison import largest_error
from lstm_triton.measure.contenders import OURS, TORCH, Contender, contenders
from lstm_triton.measure.timing import graphed, time_alternately
from lstm_triton.measure.workload import Workload

from . import rows

CHECKED_STEPS = 16
TIMED_STEPS = 400


def _resident_variants(default: Resident, w: Workload) -> Iterator[tuple[str, Resident]]:
    """Each differs from the default in one decision."""
    yield "no prefetch", default._replace(ahead=0)
    if default.blocks == 1:
        for samples in (2, 4, 8):
            yield f"{samples} samples", default._replace(samples=samples)
        yield "2 backward splits", default._replace(backward_splits=2)
        return
    half, cell = w.dtype != "float32", CELLS["rnn_tanh" if w.cell == "RNN" else w.cell.lower()]
    for units in rules.fitting_units(cell, w.hidden):
        yield f"{units} units", rules.shared_tiling(w.hidden, units, default.tiles, half)
    for tiles in (1, 2, 4):
        if tiles * default.samples < 2 * w.batch:
            yield f"{tiles} tiles", rules.shared_tiling(w.hidden, default.units, tiles, half)
    if default.tiles > 1:
        yield "late read" if default.early else "early read", default._replace(early=not default.early)
    if half:
        yield "float32 exchange" if default.packed else "packed exchange", default._replace(packed=not default.packed)


def candidates(w: Workload, device: torch.device) -> dict[str, Plan]:
    ours = contenders(replace(w, steps=min(w.steps, 2)), device)[OURS]
    default, directions = explain(ours.module, *ours.args, **ours.kwargs).plan, 1 + w.bidirectional
    assert default is not None
    plans: dict[str, Plan | None] = {"default": default}
    if isinstance(default.tiling, Resident):
        for name, tiling in _resident_variants(default.tiling, w):
            plans[name] = rules.resident_plan(tiling, w.batch, default.grid[1], kernel_device.multiprocessors(device))
    if default.family == "stepwise" or w.hidden > 512:
        for each in rules.stepwise_tilings(w.is_cell and w.dtype == "float32"):
            plans[f"stepwise, {each.samples} samples"] = rules.stepwise_plan(each, w.hidden, w.batch, directions, "")
    return {name: plan for name, plan in plans.items() if plan and (plan is default or plan.tiling != default.tiling)}


def _forced(plan: Plan) -> AbstractContextManager[Any]:
    return mock.patch.object(kernel_device, "plan_for", lambda call: plan)


def _check(job: tuple[Workload, Plan, torch.device]) -> float:
    """Also compiles what the timing needs."""
    workload, plan, device = job
    ours = contenders(replace(workload, steps=min(workload.steps, CHECKED_STEPS)), device)[OURS]
    with _forced(plan):
        ours.training()()
        ours.inference()()
        return largest_error(ours)


def _time(contender: Contender, device: torch.device, in_graph: bool) -> list[float]:
    """Training and inference. A CUDA graph keeps the host from hiding a difference between plans."""
    steps = {"training": contender.training(), "inference": contender.inference()}
    if in_graph:
        steps = {name: graphed(step) for name, step in steps.items()}
    return [timing.median for timing in time_alternately(steps, device, 5 if device.type == "cuda" else 2).values()]


def main() -> None:
    parser = rows.parser(__doc__)
    rows.add_rehearsal(parser)
    parser.add_argument("--output", type=Path, help="also write the table as JSON")
    args = parser.parse_args()
    (device, backend), table = rows.open_device(args.rehearse), []
    workloads = [replace(each, steps=min(each.steps, TIMED_STEPS)) for each in rows.chosen(args.rows)]
    with backend:
        if args.rehearse:
            workloads = [replace(rows.shrunk(each), batch=9, layers=1) for each in workloads]
        plans = {workload: candidates(workload, device) for workload in workloads}
        jobs = [(workload, plan, device) for workload in workloads for plan in plans[workload].values()]
        errors = iter(list(map(_check, jobs)) if args.rehearse else rows.in_parallel(_check, jobs))
        for workload in workloads:
            found, in_graph = contenders(workload, device), not args.rehearse and workload.sequences != "packed"
            print(
                f"\n{workload.name}: {workload.describe()}\n  {'ms':<24}{'training':>10}{'inference':>10}{'error':>9}"
            )
            print(
                f"  {TORCH + ', no graph':<24}"
                + "".join(f"{each:10.3f}" for each in _time(found[TORCH], device, False))
            )
            for name, plan in plans[workload].items():
                error = next(errors)
                with _forced(plan):
                    times = _time(found[OURS], device, in_graph) if error <= workload.tolerance else []
                print(
                    f"  {name:<24}{''.join(f'{each:10.3f}' for each in times) or 'WRONG':>20}{error:9.1e}", flush=True
                )
                table.append(
                    {"row": workload.name, "variant": name, "plan": str(plan), "error": error, "milliseconds": times}
                )
            if args.output:
                args.output.write_text(json.dumps(table, indent=1) + "\n")
    if not all(entry["milliseconds"] for entry in table):
        sys.exit("some variants gave wrong results")


if __name__ == "__main__":
    main()
