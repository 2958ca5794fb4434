"""What can be counted without a GPU, for an H100: launches, bytes, registers, instructions and host time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

import lstm_triton
from lstm_triton.kernels import launch
from lstm_triton.measure.contenders import OURS, TORCH, contenders
from lstm_triton.measure.timing import time_alternately
from lstm_triton.measure.workload import Workload

from . import rows
from .sass import resources

CPU = torch.device("cpu")
LAUNCHING = {"mm", "addmm_", "sum", "zero_", "copy_", "cat", "index_select", "where", "index_add_"}  # ATen's kernels


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Kernels are compiled, not run. Yields the list of those that would have been launched."""
    launched: list[Any] = []
    with mock.patch.object(launch, "_launch", lambda compiled, *rest: launched.append(compiled)):
        yield launched


def _peak_and_launches(workload: Workload) -> tuple[int, int, list[Any]]:
    """Peak bytes beyond the inputs and weights, ATen's launches, and our kernels."""
    ours = contenders(workload, CPU)[OURS]
    # Products over no columns: the same calls and allocations, with none of the arithmetic.
    mm, addmm = torch.mm, torch.Tensor.addmm_
    with (
        compile_only() as launched,
        mock.patch.object(torch, "mm", lambda left, right, out: mm(left[:, :0], right[:0], out=out)),
        mock.patch.object(torch.Tensor, "addmm_", lambda out, left, right: addmm(out, left[:, :0], right[:0])),
    ):
        step = ours.inference() if workload.inference_only else ours.training()
        launched.clear()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            step()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    peak = max(accumulate(size for _, size in changes))
    return peak, sum(map(_launches, profiler.events())), launched


def _launches(event: Any) -> bool:
    def counted(each: Any) -> bool:
        return each.name.removeprefix("aten::") in LAUNCHING

    parent = event.cpu_parent
    while parent and not counted(parent):
        parent = parent.cpu_parent
    return counted(event) and parent is None


def print_row(workload: Workload) -> None:
    peak, launches, kernels = _peak_and_launches(workload)
    print(f"{workload.name}: {launches + len(kernels)} launches, {len(kernels)} ours; peak {peak / 2**20:,.1f} MiB")
    for kernel in dict.fromkeys(kernels):
        print(f"  {kernel.name:<18}{resources(kernel)}", flush=True)


def print_host_times() -> None:
    """On layers so small that arithmetic takes no time. A launch of ours costs nothing here, and ATen's little."""
    print(f"\n{'host microseconds':<52}{'torch.nn':>10}{'fallback':>10}{'kernels':>10}")
    tiny = Workload("", "LSTM", steps=2, batch=2, input=8, hidden=8)
    shapes = [tiny, replace(tiny, steps=1), replace(tiny, layers=2, bidirectional=True), replace(tiny, cell="GRU")]
    torch.set_flush_denormal(True)  # nothing fills the buffers, and denormals are slow
    for workload in [*shapes, replace(tiny, cell="LSTMCell")]:
        found = contenders(workload, CPU)
        for mode in ("inference", "training"):
            with lstm_triton.use_backend("auto"):
                steps = {name: getattr(found[name], mode)() for name in (TORCH, OURS)}
                times = list(time_alternately(steps, CPU, 25).values())
            with compile_only():
                times += time_alternately({OURS: getattr(found[OURS], mode)()}, CPU, 25).values()
            label = workload.describe().replace("B=2 I=8 H=8 float32", "").replace(" full", "")
            print(
                f"{' '.join(label.split()) + ', ' + mode:<52}" + "".join(f"{1e3 * each.median:10.0f}" for each in times)
            )


def main() -> None:
    parser = rows.parser(__doc__)
    parser.add_argument("--host", action="store_true", help="print only the host times")
    args = parser.parse_args()
    with rows.simulated():
        if args.host:
            torch.set_num_threads(1)
            print_host_times()
        else:
            for workload in rows.chosen(args.rows):
                print_row(workload)


if __name__ == "__main__":
    main()
