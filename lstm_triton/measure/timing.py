"""Wall-clock time and peak memory, as a training loop sees them: the host's share counts."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from .workers import Setting

Step = Callable[[], object]
SAMPLE_SECONDS = 0.02  # calls run back to back for this long, so that one wait for the GPU is a small part of a sample
ROUNDS = 9


@dataclass(frozen=True)
class Timing:
    """Milliseconds for one call: the median and the quartiles."""

    median: float
    low: float
    high: float


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_for(step: Step, device: torch.device, calls: int = 1) -> float:
    synchronize(device)
    started = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize(device)
    return (time.perf_counter() - started) / calls


def time_alternately(
    steps: dict[str, Step], device: torch.device, rounds: int = ROUNDS, settings: Mapping[str, Setting] | None = None
) -> dict[str, Timing]:
    """The contenders take turns, so that drifting clocks and neighbours hit them all alike.

    A step with an entry in `settings` runs inside it. The first call after entering one is not timed.
    """

    def sample(name: str, calls: int, is_first: bool = False) -> float:
        setting = (settings or {}).get(name)
        with setting() if setting else nullcontext():
            if setting or is_first:
                steps[name]()
            return seconds_for(steps[name], device, calls)

    calls = {name: max(1, round(SAMPLE_SECONDS / sample(name, 1, is_first=True))) for name in steps}
    samples = [[1e3 * sample(name, calls[name]) for name in steps] for _ in range(rounds)]
    quartiles = [statistics.quantiles(column, n=4, method="inclusive") for column in zip(*samples, strict=True)]
    return {name: Timing(median, low, high) for name, (low, median, high) in zip(steps, quartiles, strict=True)}


def graphed(step: Step) -> Step:
    """The same work as a CUDA graph, which takes the host out of the time."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # which also restores the stream when a capture fails: `graph` does not
        step()
        with torch.cuda.graph(graph, stream=stream):
            results = step()
    torch.cuda.current_stream().wait_stream(stream)

    def replay(owner: Step = step) -> object:  # the graph reads the step's tensors, so they must outlive it
        graph.replay()
        return results

    return replay


def peak_bytes(step: Step) -> int:
    """GPU memory that a call takes beyond its inputs and weights."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before
