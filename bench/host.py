"""The host's time for a call, with a driver that launches nothing. Needs no GPU."""

import argparse
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import lstm_triton
from lstm_triton import functional
from lstm_triton.kernels.plan import MOST_SMALL_ROWS

from .dry_run import dry_run

Step = Callable[[], object]
STEPS, BATCH, WIDTH = 20, 4, 8  # so small that PyTorch's own arithmetic, where there is any, takes no time
CALLS, ROUNDS = 40, 40


class Floor(torch.autograd.Function):
    """The least that any layer with its own backward pass costs: it only allocates its results and gradients."""

    @staticmethod
    def forward(ctx: Any, shapes: list[torch.Size], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple([tensors[0].new_empty(*shape) for shape in shapes])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *map(torch.empty_like, ctx.saved_tensors)


@dataclass(frozen=True)
class Case:
    name: str
    kind: str = "LSTM"
    steps: int = STEPS
    hidden: int = WIDTH
    layers: int = 1
    bidirectional: bool = False
    batch_first: bool = False
    dropout: float = 0.0
    extra: str = ""  # "packed", "lengths", "reset", "autocast" or "new length"

    def module(self, home: Any) -> nn.Module:
        if self.kind.endswith("Cell"):
            return getattr(home, self.kind)(WIDTH, self.hidden)
        return getattr(home, self.kind)(WIDTH, self.hidden, self.layers, **self._layer_options())

    def _layer_options(self) -> dict[str, Any]:
        return {"bidirectional": self.bidirectional, "batch_first": self.batch_first, "dropout": self.dropout}

    def function(self, module: Any) -> Callable[..., Any]:
        if self.kind.endswith("Cell"):
            function, weights, options = f"{self.kind[:-4].lower()}_cell", list(module.parameters()), {}
        else:
            function, weights, options = (
                self.kind.lower(),
                module.all_weights,
                self._layer_options() | {"training": True},
            )
        run = partial(getattr(functional, function), **options)
        return lambda x, hx, **extras: run(x, weights, hx, **extras)

    def arguments(self, steps: int) -> tuple[Any, Any, dict[str, Tensor]]:
        """A single step comes with a state, as it does in use."""
        is_cell = self.kind.endswith("Cell")
        x: Any = torch.randn(*(BATCH,) if is_cell else (BATCH, steps) if self.batch_first else (steps, BATCH), WIDTH)
        h = torch.randn(*() if is_cell else (self.layers,), BATCH, self.hidden)
        hx = None if steps > 1 else (h, h.clone()) if self.kind.startswith("LSTM") else h
        offered = {"lengths": torch.randint(1, steps + 1, (BATCH,)), "reset": torch.rand(steps, BATCH) < 0.1}
        if self.extra == "packed":
            x = pack_padded_sequence(x, offered["lengths"], enforce_sorted=False)
        _data(x).requires_grad_()
        return x, hx, {name: value for name, value in offered.items() if name == self.extra}


CASES = (
    Case("LSTM"),
    Case("LSTM, batch first", batch_first=True),
    Case("LSTM, 136 wide", hidden=136),
    Case("LSTM, 2 layers", layers=2),
    Case("LSTM, 2 layers, dropout", layers=2, dropout=0.5),
    Case("LSTM, 3 layers, 136 wide", layers=3, hidden=136, batch_first=True),
    Case("LSTM, 2 bidirectional layers", layers=2, bidirectional=True),
    Case("LSTM, on cuBLAS", steps=MOST_SMALL_ROWS // BATCH + 1),
    Case("GRU", "GRU"),
    *[Case(f"LSTM, {extra}", extra=extra) for extra in ("packed", "lengths", "reset", "autocast", "new length")],
    Case("LSTM, 1 step", steps=1),
    *[Case(kind, kind, steps=1) for kind in ("LSTMCell", "GRUCell", "RNNCell")],
)


def _data(value: Any) -> Tensor:
    return value.data if isinstance(value, PackedSequence) else value


def _first(result: Any) -> Tensor:
    return _data(result[0] if isinstance(result, tuple) else result)


def _step(case: Case, run: Callable[..., Any], weights: list[Tensor], training: bool) -> Step:
    jobs = []
    for steps in range(case.steps, case.steps + 300) if case.extra == "new length" else [case.steps]:
        x, hx, extras = case.arguments(steps)
        jobs.append((x, hx, extras, [_data(x), *weights], torch.zeros_like(_first(run(x, hx, **extras)))))
    turns = cycle(jobs)

    def step() -> object:
        x, hx, extras, leaves, upstream = next(turns)
        result = run(x, hx, **extras)
        return torch.autograd.grad(_first(result), leaves, upstream) if training else result

    return step


def _floor(case: Case, module: nn.Module) -> Callable[..., Any]:
    x, hx, extras = case.arguments(case.steps)
    found = torch.utils._pytree.tree_leaves(module(x, hx, **extras))
    shapes, weights = (
        [each.shape for each in found if each is not None and each.is_floating_point()],
        list(module.parameters()),
    )
    return lambda x, hx, **extras: Floor.apply(shapes, _data(x), *weights)


def microseconds(case: Case, training: bool, rounds: int = ROUNDS) -> dict[str, float]:
    """For each way of making the call, the fastest of several rounds: whatever else runs can only add to it."""
    module = case.module(lstm_triton)
    ways: dict[str, tuple[Callable[..., Any], nn.Module]] = {
        "module": (module, module),
        "functional": (case.function(module), module),
    }
    if not case.extra and training:
        ways["floor"] = _floor(case, module), module
    if case.steps == 1:
        ways["torch.nn"] = (stock := case.module(nn)), stock
    best = dict.fromkeys(ways, float("inf"))
    with torch.autocast("cpu", torch.bfloat16) if case.extra == "autocast" else nullcontext():
        steps = {name: _step(case, run, list(owner.parameters()), training) for name, (run, owner) in ways.items()}
        with torch.set_grad_enabled(training):
            for _ in range(rounds):
                for name, step in steps.items():
                    started = time.perf_counter()
                    for _ in range(CALLS):
                        step()
                    best[name] = min(best[name], (time.perf_counter() - started) / CALLS * 1e6)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # nothing fills the buffers, and denormals are slow
    inference, training = ("module", "functional", "torch.nn"), ("module", "functional", "torch.nn", "floor")
    print(f"{'microseconds':<30}{'inference':<33}training")
    print(" " * 25 + "".join(f"{name:>11}" for name in (*inference, *training, "over floor")))
    with dry_run():
        for case in CASES:
            without, with_backward = (microseconds(case, mode, rounds) for mode in (False, True))
            times = [*map(without.get, inference), *map(with_backward.get, training)]
            ratio = f"{with_backward['module'] / with_backward['floor']:10.1f}x" if "floor" in with_backward else ""
            print(
                f"{case.name:<25.25}" + "".join(f"{each:11.1f}" if each else " " * 11 for each in times) + ratio,
                flush=True,
            )


if __name__ == "__main__":
    main()
