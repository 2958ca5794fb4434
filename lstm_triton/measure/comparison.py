"""One workload, checked and then timed beside `torch.nn`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch

from ..explanation import explain
from .accuracy import errors, evaluate_in_float64
from .contenders import OURS, TORCH, Contender, contenders
from .timing import ROUNDS, Step, Timing, graphed, peak_bytes, time_alternately
from .workload import Workload

CHECKED_STEPS = 256  # the float64 reference keeps some twenty tensors for each step; no plan depends on the length
IN_GRAPH = ", CUDA graph"


@dataclass
class Comparison:
    path: str
    errors: dict[str, float]  # the largest relative L2 error of any result or gradient
    limit: float
    training: dict[str, Timing] = field(default_factory=dict)
    inference: dict[str, Timing] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def correct(self) -> bool:
        return self.errors[OURS] <= self.limit


def largest_error(contender: Contender) -> float:
    got = contender.evaluate()
    return max(errors(got, evaluate_in_float64(contender.module, *contender.args, **contender.kwargs)).values())


def check(workload: Workload, device: torch.device) -> Comparison:
    found = contenders(replace(workload, steps=min(workload.steps, CHECKED_STEPS)), device)
    path = str(explain(found[OURS].module, *found[OURS].args, **found[OURS].kwargs))
    return Comparison(path, {name: largest_error(found[name]) for name in (OURS, TORCH)}, workload.tolerance)


def compare(
    workload: Workload,
    device: torch.device,
    peers: Mapping[str, Callable[[], Contender]] | None = None,
    rounds: int = ROUNDS,
) -> Comparison:
    """Wrong results are not timed. `peers` make further contenders, which may fail to run."""
    result = check(workload, device)
    if not result.correct:
        return result
    found = contenders(workload, device)
    main = Contender.inference if workload.inference_only else Contender.training
    steps = {name: main(contender) for name, contender in found.items()}

    def attempt(name: str, make: Callable[[], Step]) -> None:
        try:
            (step := make())()
        except Exception as error:
            result.skipped[name] = f"{type(error).__name__}: {error}".splitlines()[0]
        else:
            steps[name] = step

    for name, make in (peers or {}).items():
        attempt(name, lambda: main(make()))  # noqa: B023
    if device.type == "cuda":
        result.memory = {name: peak_bytes(steps[name]) for name in (OURS, TORCH)}
        if workload.sequences in ("full", "reset"):  # a packed call copies from the host, which a graph cannot hold
            for name in (OURS, TORCH):
                attempt(name + IN_GRAPH, lambda: graphed(steps[name]))  # noqa: B023
    timings = time_alternately(steps, device, rounds)
    if workload.inference_only:
        result.inference = timings
    else:
        result.training = timings
        result.inference = time_alternately({name: found[name].inference() for name in (OURS, TORCH)}, device, rounds)
    return result
