"""Checks and times `Recurrent`, the ready-made cells and `recurrent_dropout`, in training."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

import lstm_triton
from lstm_triton import cells
from lstm_triton.kernels.plan import Resident
from lstm_triton.measure import accuracy, timing

from . import host, progress, rows
from .cell_cases import CASES, Case, training_step
from .dry_run import dry_run, recorded_launches
from .loop_model import estimate
from .sass import resources

CHECKED_STEPS = 12  # few, as a layer norm amplifies any rounding from step to step
LOOPED_STEPS = 100  # of the Python loop, whose time is scaled to the case's steps
MOST_OVER_LSTM = {"hand-written LSTM": 1.15, "LayerNormLSTM": 2.0}
LEAST_OVER_LOOP, LEAST_OVER_FLASHRNN = 20, 2
# Microseconds a step with backward, by heads: FlashRNN's published figures for its fused kernels on an H100.
FLASHRNN = {"768 in 1": 13.3, "768 in 3": 11.0, "768 in 6": 8.8, "768 in 12": 8.4}


def _error(case: Case, device: torch.device) -> dict[str, Any]:
    module, arguments = replace(case, steps=min(case.steps, CHECKED_STEPS)).build(device)
    if isinstance(cell := getattr(module, "cell", None), cells.Zoneout):
        cell.p = (0.0, 1.0)  # the same kernels, with masks that the loop draws too
    found = []
    for evaluate in (accuracy.evaluate, accuracy.evaluate_in_float64):
        torch.manual_seed(0)
        found.append(evaluate(module, *arguments))
    errors = accuracy.errors(*found)
    worst = max(errors, key=errors.__getitem__)
    limit, how = accuracy.tolerance_for(module, *arguments), lstm_triton.explain(module, *arguments)
    return {"path": repr(how), "error": errors[worst], "worst": worst, "limit": limit}


def compile_case(case: Case) -> None:
    training_step(*replace(case, steps=2).build(torch.device("cuda")))()


def measure(job: tuple[Case, bool]) -> Iterator[dict[str, Any]]:
    case, rehearse = job
    device = rows.device_for(rehearse)
    yield (found := _error(case, device))
    module, arguments = case.build(device)
    step = training_step(module, arguments)
    steps = {"milliseconds": step} if rehearse else {"milliseconds": step, "as a CUDA graph": timing.graphed(step)}
    found |= {name: each.median for name, each in timing.time_alternately(steps, device, 2 if rehearse else 3).items()}
    if isinstance(module, lstm_triton.Recurrent) and not case.heads:
        with lstm_triton.use_backend("reference"):
            loop = training_step(*(short := replace(case, steps=min(case.steps, LOOPED_STEPS))).build(device))
            seconds = min(timing.seconds_for(loop, device) for _ in range(2))
        found["Python loop"] = 1e3 * seconds * case.steps / short.steps
    yield found


def _verdict(ratio: float, what: str, most: float | None = None, least: float | None = None) -> str:
    is_met = (most is None or ratio <= most) and (least is None or ratio >= least)
    return f"{ratio:.2f}x {what}" + ("" if most is least else f" ({'met' if is_met else 'MISSED'}: {most or least}x)")


def _describe(case: Case, found: dict[str, Any], results: dict[str, Any]) -> str:
    ours, lstm = found["milliseconds"], results.get(f"LSTM, {case.shape}", {}).get("milliseconds")
    parts = [f"{ours:7.3f} ms", f"graphed {found.get('as a CUDA graph', ours):.3f}", f"error {found['error']:.0e}"]
    if lstm and case.layer != "LSTM":
        parts.append(_verdict(ours / lstm, "LSTM's time", most=MOST_OVER_LSTM.get(case.layer)))
    if "Python loop" in found:
        parts.append(_verdict(found["Python loop"] / ours, "the loop's speed", least=LEAST_OVER_LOOP))
    if case.heads:
        published = FLASHRNN[case.shape] * case.steps / 1e3
        parts.append(_verdict(published / ours, "FlashRNN's published speed", least=LEAST_OVER_FLASHRNN))
    return ", ".join(parts)


def run(args: argparse.Namespace, cases: list[Case]) -> None:
    rows.device_for(args.rehearse)
    state = progress.Progress(args, "cells")
    results = state.results.setdefault("cases", {})
    waiting = [each.shrunk() if args.rehearse else each for each in cases if each.name not in results]
    if not args.rehearse:
        rows.compile_ahead(compile_case, waiting, state.deadline)
    with rows.worker(args.rehearse, state.deadline) as workers:
        for outcome in workers.run(measure, [(each, args.rehearse) for each in waiting], args.timeout):
            case, found = outcome.job[0], outcome.value or {}
            if not outcome.failure and not found["error"] <= found["limit"]:
                outcome.failure = f"{found['worst']} errs by {found['error']:.1e}, limit {found['limit']:.0e}"
            results[case.name] = found | {"failure": outcome.failure}
            state.save()
            timed = _describe(case, found, results) if "milliseconds" in found else ""
            print(f"{case.name:<26}{timed}{outcome.failure and f' FAILED: {outcome.failure}'}", flush=True)
    failed = [name for name, each in results.items() if each["failure"]]
    state.finish(failed, [each.name for each in cases if each.name not in results])


def _host_microseconds(case: Case) -> float:
    step = training_step(*replace(case, steps=host.STEPS, batch=host.BATCH, width=48).build(torch.device("cpu")))
    return 1e6 * min(timing.seconds_for(step, torch.device("cpu"), host.CALLS) for _ in range(10))


def _cycles(kernel: Any, how: Any) -> str:
    """The model knows no streamed phases, and no wait for a sum between blocks."""
    if not isinstance(tiling := how.plan.tiling, Resident) or (tiling.blocks > 1 and "sum_units" in how.source):
        return "not modelled"
    return f"{estimate(kernel, tiling.tiles).cycles:,.0f} cycles"


def model(cases: list[Case]) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # nothing fills the buffers, and denormals are slow
    with dry_run():
        for case in cases:
            module, arguments = replace(case, steps=2).build(torch.device("cpu"))
            with recorded_launches() as kernels:
                started = time.perf_counter()
                training_step(module, arguments)()
            line = f"{case.name:<26}first call {time.perf_counter() - started:4.1f} s"
            print(line + (f", host {_host_microseconds(case):.0f} us" if case.shape == "small" else ""))
            how = lstm_triton.explain(module, *arguments)
            for kernel in dict.fromkeys(each for each in kernels if each.name.startswith(("resident", "streamed"))):
                print(f"  {kernel.name:<20}{_cycles(kernel, how):<15}{resources(kernel)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="only the cases with this in their name")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for one case (default 120)")
    parser.add_argument("--model", action="store_true", help="without a GPU: modelled cycles a turn, and host time")
    rows.add_rehearsal(parser)
    progress.add_arguments(parser, "bench/results/cells/<gpu>.json")
    args = parser.parse_args()
    if not (cases := [each for each in CASES if args.only in each.name]):
        parser.error(f"no case has {args.only!r} in its name")
    model(cases) if args.model else run(args, cases)


if __name__ == "__main__":
    main()
