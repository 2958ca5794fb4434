"""Random shapes, each run twice while other kernels compete for the GPU: no hang, no wrong value, no changed bit."""

import argparse
import random
from dataclasses import replace

import torch
from tqdm import trange

from lstm_triton.measure.comparison import largest_error
from lstm_triton.measure.contenders import OURS, Contender, contenders
from lstm_triton.measure.workload import DTYPE_NAMES, Workload

from . import rows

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


def _compile(layer: Workload) -> None:
    for batch in BATCHES:
        contenders(replace(layer, batch=batch), torch.device("cuda"))[OURS].evaluate()


def soak(layers: list[Workload], cases: int, rng: random.Random, device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    if on_gpu:
        noise, stream = torch.randn(2048, 2048, device=device), torch.cuda.Stream()
    modules = {layer: contenders(layer, device)[OURS].module for layer in layers}
    for case in trange(cases, mininterval=10):
        layer = rng.choice(layers)
        steps, batch = (rng.randint(2, 40), rng.randint(1, rng.choice(BATCHES))) if on_gpu else (2, rng.randint(1, 9))
        workload = replace(layer, steps=steps, batch=batch)
        ours = Contender(modules[layer], *workload.inputs(device).call(layer.sequences))
        first = ours.evaluate()
        if on_gpu:
            with torch.cuda.stream(stream):
                for _ in range(rng.randint(1, 8)):
                    (noise @ noise).relu_()
        second = ours.evaluate()
        if changed := [name for name in first if not torch.equal(first[name], second[name])]:
            raise SystemExit(f"{workload.describe()}: a repeat changed {changed}")
        if case % 20 == 0 and not (error := largest_error(ours)) <= layer.tolerance:
            raise SystemExit(f"{workload.describe()}: error {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    rows.add_rehearsal(parser)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--layers", type=int, default=32, help="distinct layers that the cases are drawn from")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    (device, backend), rng = rows.open_device(args.rehearse), random.Random(args.seed)
    layers = _layers(rng, args.layers)
    if args.rehearse:
        layers = [rows.shrunk(each) for each in layers]
    else:
        rows.in_parallel(_compile, layers)
    with backend:
        soak(layers, args.cases, rng, device)
    print(f"{args.cases} cases repeated bit for bit")


if __name__ == "__main__":
    main()
