"""One workload, checked and then timed beside `torch.nn`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from operator import methodcaller

import torch
from torch import Tensor

from .. import explain
from .accuracy import errors, faults
from .contenders import OURS, OURS_KERNELS, TORCH, Contender, baseline_name, contenders
from .peers import installed_peers
from .timing import ROUNDS, Step, Timing, graphed, peak_bytes, time_alternately
from .workers import one_line
from .workload import Workload

IN_GRAPH = ", CUDA graph"
Peers = Mapping[str, Callable[[], Contender]]


class CaptureFailed(Exception):
    """A failed capture can leave PyTorch's allocator and generator in capture mode, so nothing is timed after one."""


@dataclass
class Comparison:
    path: str
    baseline: str  # the contender that speed-ups are over
    limit: float
    errors: dict[str, float] = field(default_factory=dict)  # the largest relative L2 error of any result or gradient
    wrong: dict[str, str] = field(default_factory=dict)  # the first fault of each contender that has one
    training: dict[str, Timing] = field(default_factory=dict)
    inference: dict[str, Timing] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def correct(self) -> bool:
        return not any(name.startswith(OURS) for name in self.wrong)


class Judge:
    """Compares the results of the very steps that are timed, at their full size, with float64."""

    def __init__(self, limit: float, training: bool) -> None:
        self.limit, self.training = limit, training
        self._wanted: dict[Contender, dict[str, Tensor]] = {}

    def __call__(self, contender: Contender, step: Step) -> tuple[float, list[str]]:
        """The largest error of a whole tensor, and the faults."""
        model = contender.same_as or contender
        if model not in self._wanted:
            self._wanted[model] = model.in_float64(self.training)
        got = contender.run(step)
        want = dict(list(self._wanted[model].items())[: len(got)])  # gradients come last, and inference has none
        return max(errors(got, want).values()), faults(got, want, self.limit)


def compare_in_stages(
    workload: Workload, device: torch.device, peers: Peers | None = None, rounds: int = ROUNDS
) -> Iterator[Comparison]:
    """Yields the comparison so far before each stage that could take the process down: each peer, and each graph."""
    with workload.precision():
        yield from _stages(workload, device, peers, rounds)


def _stages(workload: Workload, device: torch.device, peers: Peers | None, rounds: int) -> Iterator[Comparison]:
    found, baseline, trains = contenders(workload, device), baseline_name(workload), not workload.inference_only
    ours = found[OURS]
    limit = found.get(OURS_KERNELS, ours).tolerance()  # on a GPU, cuDNN follows the same setting as the kernels
    result = Comparison(str(explain(ours.module, *ours.args, **ours.kwargs)), baseline, limit)
    judge, main = Judge(result.limit, trains), methodcaller("training" if trains else "inference")
    timings = result.training if trains else result.inference

    def may_be_timed(name: str, contender: Contender, step: Step) -> bool:
        """torch.nn is timed whatever its error: it is what users have, and leaving it out would flatter us."""
        error, found_faults = judge(contender, step)
        result.errors[name] = max(error, result.errors.get(name, 0))
        if found_faults:
            result.wrong.setdefault(name, found_faults[0])
        return not found_faults or name.startswith(TORCH)

    steps = {name: main(contender) for name, contender in found.items()}
    inference = {name: found[name].inference() for name in (OURS, OURS_KERNELS, baseline) if trains and name in found}
    for name, step in (*steps.items(), *inference.items()):
        may_be_timed(name, found[name], step)
    if not result.correct:
        yield result
        return
    if device.type == "cuda":
        result.memory = {name: peak_bytes(steps[name]) for name in (OURS, baseline)}
    timings |= time_alternately(steps, device, rounds)
    if trains:
        result.inference = time_alternately(inference, device, rounds)
    yield result

    for name, make in (peers or {}).items():
        try:
            if may_be_timed(name, peer := make(), step := main(peer)):
                timings |= time_alternately(steps | {name: step}, device, rounds)
                steps[name] = step
        except Exception as error:
            result.skipped[name] = one_line(error)
        yield result

    graphs = {}
    for name in (baseline, OURS) if can_capture(workload, device) else ():
        try:
            step = graphed(steps[name])
        except Exception as error:
            result.skipped[name + IN_GRAPH] = one_line(error)
            yield result
            raise CaptureFailed(name) from error
        if may_be_timed(name + IN_GRAPH, found[name], step):
            graphs[name + IN_GRAPH] = step
            timings |= time_alternately(graphs, device, rounds)
        yield result


def can_capture(workload: Workload, device: torch.device) -> bool:
    """A packed call copies from the host, which a graph cannot hold."""
    return device.type == "cuda" and workload.sequences in ("full", "reset")


def compare(workload: Workload, device: torch.device, peers: Peers | None = None, rounds: int = ROUNDS) -> Comparison:
    """Wrong results are not timed. `peers` make further contenders, which may fail to run."""
    with suppress(CaptureFailed):  # `skipped` says why
        for stage in compare_in_stages(workload, device, peers, rounds):
            latest = stage
    return latest


def measure_row(workload: Workload, device: torch.device, with_peers: bool, rounds: int) -> Iterator[Comparison]:
    torch.cuda.empty_cache()
    return compare_in_stages(workload, device, installed_peers(workload, device) if with_peers else None, rounds)
