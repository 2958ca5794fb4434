"""Random shapes, each run twice while other kernels compete for the GPU: no hang, no wrong value, no changed bit."""

import argparse
import random
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lstm_triton import use_backend
from lstm_triton.measure.accuracy import evaluate_in_float64, faults
from lstm_triton.measure.contenders import OURS, Contender, contenders
from lstm_triton.measure.workload import DTYPE_NAMES, Workload

from . import progress, rows

BATCHES = (1, 7, 8, 9, 31, 64, 100, 257, 600, 1500)


def _layers(rng: random.Random, count: int) -> list[Workload]:
    """Only these need compiling: the steps and the batch then vary freely."""
    layers = []
    for _ in range(count):
        sequences = rng.choice(["full", "full", "packed", "lengths", "reset"])
        hidden = round(2 ** rng.uniform(3, 10.1))
        sizes = 2, 1, rng.randint(1, 300), hidden, rng.choice([1, 1, 2]), sequences != "reset" and rng.random() < 0.5
        layers.append(
            Workload("soak", rng.choice(["LSTM", "LSTM", "GRU", "RNN"]), *sizes, rng.choice(DTYPE_NAMES), sequences)
        )
    return layers


class Case(NamedTuple):
    number: int
    layer: Workload
    steps: int
    batch: int

    @property
    def workload(self) -> Workload:
        return replace(self.layer, steps=self.steps, batch=self.batch)


def _case(number: int, layers: list[Workload], rng: random.Random, rehearse: bool) -> Case:
    sizes = (2, rng.randint(1, 9)) if rehearse else (rng.randint(2, 40), rng.randint(1, rng.choice(BATCHES)))
    return Case(number, rng.choice(layers), *sizes)


def _compile(layer: Workload) -> None:
    with use_backend("triton"):
        for batch in BATCHES:
            contenders(replace(layer, batch=batch), torch.device("cuda"))[OURS].evaluate()


@cache
def _module(layer: Workload, device: torch.device) -> nn.Module:
    return contenders(layer, device)[OURS].module


@cache
def _noise() -> tuple[Tensor, torch.cuda.Stream]:
    return torch.randn(2048, 2048).cuda(), torch.cuda.Stream()


def run_case(case: Case, device: torch.device) -> str:
    """What is wrong, if anything."""
    ours = Contender(_module(case.layer, device), *case.workload.inputs(device).call(case.layer.sequences))
    with use_backend("triton"):
        first, limit = ours.evaluate(), ours.tolerance()
        if device.type == "cuda":
            noise, stream = _noise()
            with torch.cuda.stream(stream):
                for _ in range(1 + case.number % 8):
                    (noise @ noise).relu_()
        second = ours.evaluate()
    if changed := [name for name in first if not torch.equal(first[name], second[name])]:
        return f"a repeat changed {changed}"
    if case.number % 20:
        return ""
    return "; ".join(faults(first, evaluate_in_float64(ours.module, *ours.args, **ours.kwargs), limit))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    rows.add_rehearsal(parser)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--layers", type=int, default=32, help="distinct layers that the cases are drawn from")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=90, help="seconds for each case (default 90)")
    progress.add_arguments(parser, "bench/results/soak/<gpu>.json")
    args = parser.parse_args()
    device, rng = rows.device_for(args.rehearse), random.Random(args.seed)
    run = progress.Progress(args, "soak", seed=args.seed, layers=args.layers)
    done, failures = run.results.setdefault("done", 0), run.results.setdefault("failures", {})
    run.save()
    layers = _layers(rng, args.layers)
    if args.rehearse:
        layers = [rows.shrunk(each) for each in layers]
    else:
        rows.compile_ahead(_compile, layers, run.deadline)
    cases = [_case(number, layers, rng, args.rehearse) for number in range(args.cases)]
    with rows.worker(args.rehearse, run.deadline) as worker:
        for outcome in worker.run(partial(run_case, device=device), cases[done:], args.timeout):
            run.results["done"] = done = done + 1
            if fault := outcome.failure or outcome.value:
                failures[f"case {outcome.job.number}"] = line = f"{outcome.job.workload.describe()}: {fault}"
                print(f"case {outcome.job.number}: {line}", flush=True)
            if done % 500 == 0:
                print(f"{done} of {args.cases} cases", flush=True)
            run.save()
    print(f"{done - len(failures)} of {done} cases repeated bit for bit")
    run.finish(list(failures), [f"{args.cases - done} cases"] if done < args.cases else [])


if __name__ == "__main__":
    main()
