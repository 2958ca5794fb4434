"""Check and time each row under other plans than its default, to see where the rules in kernels/plan/ are wrong."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from lstm_triton import use_backend
from lstm_triton.measure.comparison import Judge, can_capture
from lstm_triton.measure.contenders import OURS, Contender, baseline_name, contenders
from lstm_triton.measure.timing import Step, graphed, time_alternately
from lstm_triton.measure.workload import Workload

from . import progress, rows
from .variants import candidates, forced

TIMED_STEPS = 400


class Variant(NamedTuple):
    workload: Workload
    name: str
    plan: Any  # None for torch.nn


def _variants(workload: Workload, device: torch.device) -> list[Variant]:
    with use_backend("triton"), workload.precision():
        plans = candidates(rows.shortened(workload), device)
    return [Variant(workload, *each) for each in {baseline_name(workload): None, **plans}.items()]


def _steps(contender: Contender) -> dict[str, Step]:
    return {"training": contender.training(), "inference": contender.inference()}


def _compile(variant: Variant) -> None:
    with use_backend("triton"), forced(variant.plan), variant.workload.precision():
        for step in _steps(contenders(rows.shortened(variant.workload), torch.device("cuda"))[OURS]).values():
            step()


@lru_cache(maxsize=1)  # a row's variants come one after another, and share its data and its float64 results
def _prepared(workload: Workload, device: torch.device) -> tuple[dict[str, Contender], Judge]:
    found = contenders(workload, device)
    with use_backend("triton"), workload.precision():
        return found, Judge(found[OURS].tolerance(), training=True)


def _timed(steps: dict[str, Step], device: torch.device) -> list[float]:
    return [timing.median for timing in time_alternately(steps, device, 5 if device.type == "cuda" else 2).values()]


def measure(variant: Variant, device: torch.device) -> Iterator[dict[str, Any]]:
    """Eagerly, and then under a CUDA graph, which keeps the host from hiding a difference between plans."""
    found, judge = _prepared(variant.workload, device)
    if variant.plan is None:
        with variant.workload.precision():
            yield {"milliseconds": _timed(_steps(found[variant.name]), device), "graph": False}
        return
    with use_backend("triton"), forced(variant.plan), variant.workload.precision():
        eager = _steps(found[OURS])
        for in_graph in (False, True)[: 1 + can_capture(variant.workload, device)]:
            steps = {name: graphed(step) for name, step in eager.items()} if in_graph else eager
            errors, faults = zip(*[judge(found[OURS], step) for step in steps.values()], strict=True)
            if wrong := [fault for each in faults for fault in each]:
                yield {"error": max(errors), "failure": f"WRONG: {wrong[0]}"}
                return
            yield {"error": max(errors), "milliseconds": _timed(steps, device), "graph": in_graph}


def _line(entry: dict[str, Any]) -> str:
    times = "".join(f"{each:10.3f}" for each in entry["milliseconds"])
    error = f"{entry['error']:9.1e}" if "error" in entry else ""
    notes = "  no graph" * (entry.get("graph") is False) + f"  {entry['failure']}"
    return f"{entry['row']:<13}{entry['variant']:<24}{times:>20}{error:>9}{notes}".rstrip()


def main() -> None:
    parser = rows.parser(__doc__)
    rows.add_rehearsal(parser)
    parser.add_argument("--timeout", type=float, default=90, help="seconds for each variant (default 90)")
    progress.add_arguments(parser, "bench/results/sweep/<gpu>.json")
    args = parser.parse_args()
    device, run = rows.device_for(args.rehearse), progress.Progress(args, "sweep")
    workloads = [replace(each, steps=min(each.steps, TIMED_STEPS)) for each in rows.chosen(args.rows)]
    if args.rehearse:
        workloads = [replace(rows.shrunk(each), batch=9, layers=1) for each in workloads]
    table = {(entry["row"], entry["variant"]): entry for entry in run.results.setdefault("variants", [])}
    variants: list[Variant] = []
    failed, unlisted = [], [each.name for each in workloads]
    with rows.worker(args.rehearse, run.deadline) as worker:
        for outcome in worker.run(partial(_variants, device=device), workloads, args.timeout):
            unlisted.remove(outcome.job.name)
            variants += outcome.value or []
            if outcome.failure:
                failed.append(outcome.job.name)
                print(f"{outcome.job.name:<13}{outcome.failure}", flush=True)
        pending = [each for each in variants if (each.workload.name, each.name) not in table]
        if not args.rehearse:
            rows.compile_ahead(_compile, [each for each in pending if each.plan], run.deadline)
        print(
            f"{'row':<13}{'ms':<24}{'training':>10}{'inference':>10}{'error':>9}", *map(_line, table.values()), sep="\n"
        )
        for outcome in worker.run(partial(measure, device=device), pending, args.timeout):
            workload, name, plan = outcome.job
            entry = {"row": workload.name, "variant": name, "plan": str(plan), "milliseconds": []}
            table[workload.name, name] = entry = entry | {"failure": outcome.failure} | (outcome.value or {})
            print(_line(entry), flush=True)
            run.results["variants"].append(entry)
            run.save()
    failed += [f"{row} ({name})" for (row, name), entry in table.items() if not entry["milliseconds"]]
    left = [each.workload.name for each in variants if (each.workload.name, each.name) not in table]
    run.finish(failed, [*dict.fromkeys(left), *unlisted])


if __name__ == "__main__":
    main()
