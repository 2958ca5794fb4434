"""The layers and shapes of `bench.cells`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

import lstm_triton
from lstm_triton import Recurrent, cells
from lstm_triton.measure.accuracy import upstream_gradients

SHAPES = {"small": (100, 32, 128), "long": (1000, 64, 128), "wide": (500, 32, 512)}  # steps, batch, width
HEADS = (1, 3, 6, 12)


class HandWrittenLSTM(nn.Module):
    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.from_input, self.from_state = (nn.Linear(size, 4 * hidden_size) for size in (input_size, hidden_size))

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        i, f, g, o = (self.from_input(x) + self.from_state(state[0])).chunk(4, -1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c


class TextbookGRU(nn.Module):
    """Two matmuls in a row, so it is streamed."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.gates, self.candidate = (nn.Linear(input_size + hidden_size, count * hidden_size) for count in (2, 1))

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        r, z = self.gates(torch.cat([x, h], -1)).sigmoid().chunk(2, -1)
        return z * h + (1 - z) * self.candidate(torch.cat([x, r * h], -1)).tanh()


# From the width, a layer or a cell; and how many states that cell has.
LAYERS: dict[str, tuple[Callable[[int], nn.Module], int]] = {
    "LSTM": (lambda width: lstm_triton.LSTM(width, width), 0),
    "recurrent_dropout": (lambda width: lstm_triton.LSTM(width, width, recurrent_dropout=0.25), 0),
    "hand-written LSTM": (lambda width: HandWrittenLSTM(width, width), 2),
    "LayerNormLSTM": (lambda width: cells.LayerNormLSTM(width, width), 2),
    "LayerNormGRU": (lambda width: cells.LayerNormGRU(width, width), 1),
    "SLSTM": (lambda width: cells.SLSTM(width, width, heads=4), 4),
    "LiGRU": (lambda width: cells.LiGRU(width, width), 1),
    "Zoneout": (lambda width: cells.Zoneout(nn.LSTMCell(width, width), 0.1), 2),
    "textbook GRU": (lambda width: TextbookGRU(width, width), 1),
}


@dataclass(frozen=True)
class Case:
    layer: str
    shape: str
    steps: int
    batch: int
    width: int
    heads: int = 0  # on FlashRNN's shapes: bfloat16, and like FlashRNN with the input's projection left to the caller

    @property
    def name(self) -> str:
        return f"{self.layer}, {self.shape}"

    def shrunk(self) -> "Case":
        """Small enough for the simulator. A layer that several blocks share stays one."""
        heads = min(self.heads, 2)
        return replace(self, steps=2, batch=3, width=136 if self.width > 128 and heads < 2 else 24, heads=heads)

    def build(self, device: torch.device) -> tuple[nn.Module, tuple[Any, ...]]:
        """The layer and its arguments, which are the same on every device."""
        torch.manual_seed(0)
        make, states = LAYERS[self.layer]
        module, features, dtype = make(self.width), self.width, torch.float32
        if self.heads:
            module, features, dtype = cells.SLSTM(1, self.width, self.heads), 4 * self.width, torch.bfloat16
            module.add_module("from_input", nn.Identity())
        x = torch.randn(min(self.steps, 64), self.batch, features).to(device, dtype)
        x = x.repeat(-(-self.steps // len(x)), 1, 1)[: self.steps].requires_grad_()
        if not states:
            return module.to(device), (x,)
        zeros = x.new_zeros(states, self.batch, self.width).unbind()
        return Recurrent(module).to(device, dtype), (x, zeros if states > 1 else zeros[0])


def training_step(module: nn.Module, arguments: tuple[Any, ...]) -> Callable[[], object]:
    (upstream,) = upstream_gradients([module(*arguments)[0][:1]])
    upstream, leaves = upstream.repeat(len(arguments[0]), 1, 1), [arguments[0], *module.parameters()]
    return lambda: torch.autograd.grad(module(*arguments)[0], leaves, upstream)


CASES = [Case(layer, shape, *sizes) for shape, sizes in SHAPES.items() for layer in LAYERS]
CASES += [Case("SLSTM", f"768 in {heads}", 1024, 16, 768, heads) for heads in HEADS]
