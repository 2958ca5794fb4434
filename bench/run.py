"""Check every row against float64, time it beside torch.nn, and write bench/results/<gpu>.json."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lstm_triton.cli.bench import ROW_SECONDS, ROW_SECONDS_WITH_PEERS, report_row
from lstm_triton.measure.comparison import measure_row
from lstm_triton.measure.contenders import OURS, OURS_KERNELS, OURS_PLAIN, contenders
from lstm_triton.measure.results import is_timed, make_row
from lstm_triton.measure.timing import ROUNDS
from lstm_triton.measure.workload import Workload

from . import progress, rows, scaling
from .floors import floor_milliseconds, measure_ceilings
from .summary import summarize


def _compile(workload: Workload) -> None:
    with workload.precision():
        found = contenders(rows.shortened(workload), torch.device("cuda"))
        for name in found.keys() & {OURS, OURS_KERNELS, OURS_PLAIN}:
            found[name].training()()
            found[name].inference()()


def _call(function: Callable[[], Any]) -> Any:
    return function()


def main() -> None:
    parser = rows.parser(__doc__)
    rows.add_rehearsal(parser)
    parser.add_argument(
        "--peers", action="store_true", help="also time FlashRNN and TorchRL, which compile for minutes"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        help=f"seconds for each row (default {ROW_SECONDS}, or {ROW_SECONDS_WITH_PEERS} with --peers)",
    )
    progress.add_arguments(parser, "bench/results/<gpu>.json, or in bench/results/partial with --rows")
    args = parser.parse_args()
    device, rounds = rows.device_for(args.rehearse), 2 if args.rehearse else ROUNDS
    run = progress.Progress(args, "partial" if args.rows else "", peers=args.peers)
    results, timeout = run.results, args.timeout or (ROW_SECONDS_WITH_PEERS if args.peers else ROW_SECONDS)
    sized = rows.shrunk if args.rehearse else lambda workload: workload
    workloads = list(map(sized, rows.chosen(args.rows)))
    recorded = {row["workload"]["name"]: row for row in results.setdefault("rows", [])}
    # Rows that failed are tried again, but last, so that one that hangs cannot use up every run.
    pending = [each for each in workloads if each.name not in recorded]
    pending += [each for each in workloads if each.name in recorded and not is_timed(recorded[each.name])]
    extras: dict[str, Callable[[], Any]] = {
        "ceilings": partial(measure_ceilings, device, 64 if args.rehearse else 8192)
    }
    if not args.rows:
        extras["growth"] = partial(scaling.growth, sized(scaling.BASE), device, rounds)
        extras["first_call_seconds"] = partial(scaling.first_call_seconds, args.rehearse)
    failed = []
    if not args.rehearse:
        rows.compile_ahead(_compile, pending, run.deadline)
    with rows.worker(args.rehearse, run.deadline) as worker:

        def measure_extras(*names: str) -> None:
            for name in (each for each in names if each not in results):
                for outcome in worker.run(_call, [extras[name]], ROW_SECONDS):
                    if outcome.failure:
                        failed.append(name)
                        print(f"\n{name}: FAILED: {outcome.failure}", flush=True)
                    else:
                        results[name] = outcome.value
                        run.save()

        measure_extras("ceilings")
        task = partial(measure_row, device=device, with_peers=args.peers, rounds=rounds)
        for outcome in worker.run(task, pending, timeout):
            print(report_row(outcome), flush=True)
            ceilings = results.get("ceilings")
            recorded[outcome.job.name] = make_row(outcome, ceilings and floor_milliseconds(outcome.job, ceilings))
            results["rows"] = list(recorded.values())
            run.save()
        measure_extras(*list(extras)[1:])
    print(f"\n{summarize(results)}")
    failed += [name for name, row in recorded.items() if not is_timed(row)]
    wanted = [each.name for each in workloads] + list(extras)
    run.finish(failed, [name for name in wanted if name not in {*recorded, *results, *failed}])


if __name__ == "__main__":
    main()
