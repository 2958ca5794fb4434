"""Show where the GPU's time goes in each row: every kernel of ours and of torch.nn, in microseconds for one call."""

from collections import defaultdict
from functools import partial

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from lstm_triton.measure.contenders import OURS, OURS_KERNELS, baseline_name, contenders
from lstm_triton.measure.timing import Step, synchronize
from lstm_triton.measure.workload import Workload

from . import progress, rows

CALLS, NAME_WIDTH, KERNELS_SHOWN = 3, 60, 8
Kernels = dict[str, tuple[int, float]]  # by name: the launches in a call, and their microseconds together


def kernel_times(step: Step, device: torch.device) -> Kernels:
    """The longest first. A rehearsal has no GPU, and lists PyTorch's operators instead."""
    activity, kind = (ProfilerActivity.CPU, DeviceType.CPU)
    if device.type == "cuda":
        activity, kind = ProfilerActivity.CUDA, DeviceType.CUDA
    step()
    synchronize(device)
    with profile(activities=[activity], acc_events=True) as recording:
        for _ in range(CALLS):
            step()
        synchronize(device)
    times = defaultdict(list)
    for event in recording.events() or ():
        if event.device_type == kind:
            times[event.name.removeprefix("void ")[:NAME_WIDTH]].append(event.time_range.elapsed_us())
    ordered = sorted(times.items(), key=lambda item: -sum(item[1]))
    return {name: (round(len(each) / CALLS), round(sum(each) / CALLS, 1)) for name, each in ordered}


def measure(workload: Workload, device: torch.device) -> dict[str, Kernels]:
    with workload.precision():
        found = contenders(workload, device)
        names = (OURS_KERNELS if OURS_KERNELS in found else OURS, baseline_name(workload))
        steps = [found[name].inference() if workload.inference_only else found[name].training() for name in names]
        return {name: kernel_times(step, device) for name, step in zip(names, steps, strict=True)}


def _lines(name: str, kernels: Kernels) -> list[str]:
    shown = [f"  {time:10.1f} {count:6} x {kernel}" for kernel, (count, time) in kernels.items()][:KERNELS_SHOWN]
    return [f"  {sum(time for _, time in kernels.values()):10.1f} in all, {name}", *shown]


def main() -> None:
    parser = rows.parser(__doc__)
    rows.add_rehearsal(parser)
    progress.add_arguments(parser, "bench/results/timeline/<gpu>.json")
    args = parser.parse_args()
    device, run = rows.device_for(args.rehearse), progress.Progress(args, "timeline")
    table, failed = run.results.setdefault("rows", {}), []
    pending = [
        rows.shrunk(each) if args.rehearse else each for each in rows.chosen(args.rows) if each.name not in table
    ]
    with rows.worker(args.rehearse, run.deadline) as worker:
        for outcome in worker.run(partial(measure, device=device), pending, 120):
            print(f"{outcome.job.name}: {outcome.job.describe()}", outcome.failure and f"FAILED: {outcome.failure}")
            if outcome.failure:
                failed.append(outcome.job.name)
                continue
            table[outcome.job.name] = outcome.value
            print(*[line for each in outcome.value.items() for line in _lines(*each)], sep="\n", flush=True)
            run.save()
    run.finish(failed, [each.name for each in pending if each.name not in {*table, *failed}])


if __name__ == "__main__":
    main()
