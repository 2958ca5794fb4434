"""What can be counted without a GPU, for an H100: launches, bytes, registers and instructions."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from lstm_triton.measure.contenders import OURS, contenders
from lstm_triton.measure.workload import Workload

from . import rows
from .dry_run import dry_run, recorded_launches
from .sass import resources

LAUNCHING = {"mm", "sum", "zero_", "copy_", "cat", "index_select", "where", "native_dropout"}  # ATen's kernels


class Counts(NamedTuple):
    peak_bytes: int  # beyond the inputs and weights
    other_launches: int  # PyTorch's and cuBLAS's
    kernels: list[Any]  # ours, as launched


def count(workload: Workload) -> Counts:
    with dry_run() as driver, workload.precision():
        ours = contenders(workload, torch.device("cpu"))[OURS]
        step = ours.inference() if workload.inference_only else ours.training()
        products = driver.cublas.calls
        with (
            recorded_launches() as kernels,
            profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
        ):
            step()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    others = launches_of_pytorch(profiler) + driver.cublas.calls - products
    return Counts(max(accumulate(size for _, size in changes)), others, kernels)


def launches_of_pytorch(profiler: Any) -> int:
    return sum(map(_launches, profiler.events()))


def _launches(event: Any) -> bool:
    def counted(each: Any) -> bool:
        return each.name.removeprefix("aten::") in LAUNCHING

    parent = event.cpu_parent
    while parent and not counted(parent):
        parent = parent.cpu_parent
    return counted(event) and parent is None


def main() -> None:
    for workload in rows.chosen(rows.parser(__doc__).parse_args().rows):
        peak, others, kernels = count(workload)
        print(f"{workload.name}: {others + len(kernels)} launches, {len(kernels)} ours; peak {peak / 2**20:,.1f} MiB")
        for kernel in dict.fromkeys(kernels):
            print(f"  {kernel.name:<20}{resources(kernel)}", flush=True)


if __name__ == "__main__":
    main()
