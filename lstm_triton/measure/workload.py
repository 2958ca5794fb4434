"""A shape to measure, and random modules and inputs for it.

Everything is drawn on the CPU and then moved, so that it is the same numbers on any device.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from .accuracy import autocast, rnn_tf32

CELL_NAMES = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell")
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
DTYPE_NAMES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Workload:
    name: str
    cell: str
    steps: int
    batch: int
    input: int
    hidden: int
    layers: int = 1
    bidirectional: bool = False
    dtype: str = "float32"
    sequences: str = "full"  # or "packed", "lengths" or "reset"
    shortest: int = 1  # ragged lengths are uniform from this to `steps`
    reset_rate: float = 0.02
    inference_only: bool = False
    projection: int = 0  # an LSTM's `proj_size`
    exact: bool = False  # float32 with TF32 off
    textbook: bool = False  # a GRU with `reset_after=False`, which torch.nn lacks
    autocast: str = ""  # the 16-bit type that float32 weights and inputs run in

    def __post_init__(self) -> None:
        if self.is_cell and (self.layers > 1 or self.bidirectional or self.sequences != "full"):
            raise ValueError(f"{self.cell} is a single step: it has no layers, directions or ragged sequences")
        if self.sequences == "reset" and self.bidirectional:
            raise ValueError("reset cannot be bidirectional")
        if (self.projection and self.cell != "LSTM") or (self.textbook and self.cell != "GRU"):
            raise ValueError("only an LSTM has a projection, and only a GRU has a textbook form")
        if self.projection >= self.hidden:
            raise ValueError(f"the projection, {self.projection}, must be smaller than the hidden size, {self.hidden}")
        if (self.exact or self.autocast) and self.dtype != "float32":
            raise ValueError(f"TF32 and autocast apply to float32, not to {self.dtype}")
        if self.exact and self.autocast:
            raise ValueError("autocast does not use TF32, so it cannot be turned off")

    @property
    def width(self) -> int:
        """Of a direction's output."""
        return self.projection or self.hidden

    @property
    def is_cell(self) -> bool:
        return self.cell.endswith("Cell")

    @property
    def weight_count(self) -> int:
        directions = 1 + self.bidirectional
        columns = self.input + (self.layers - 1) * directions * self.width + self.layers * self.width
        gates = GATES[self.cell.removesuffix("Cell")]
        return directions * self.hidden * (gates * columns + self.layers * self.projection)

    def describe(self) -> str:
        projection = f" P={self.projection}" * bool(self.projection)
        sizes = f"B={self.batch} I={self.input} H={self.hidden}{projection} {'exact ' * self.exact}{self.dtype}"
        sizes += f" in autocast({self.autocast})" * bool(self.autocast)
        if self.is_cell:
            return f"{self.cell} {sizes}"
        stack = f"layers={self.layers}{' bidirectional' * self.bidirectional}"
        return f"{'textbook ' * self.textbook}{self.cell} T={self.steps} {sizes} {stack} {self.sequences}"

    def precision(self) -> AbstractContextManager[Any]:
        """The setting under which every contender must run."""
        if self.autocast:
            return autocast("cuda" if torch.cuda.is_available() else "cpu", getattr(torch, self.autocast))
        return rnn_tf32(False) if self.exact else nullcontext()

    def stock_module(self, device: torch.device) -> nn.Module:
        torch.manual_seed(0)
        options = {} if self.is_cell else {"num_layers": self.layers, "bidirectional": self.bidirectional}
        options |= {"proj_size": self.projection} if self.projection else {}
        return getattr(nn, self.cell)(self.input, self.hidden, **options).to(device, getattr(torch, self.dtype))

    def inputs(self, device: torch.device) -> "Inputs":
        torch.manual_seed(1)

        def moved(values: Tensor) -> Tensor:
            return values.to(device, getattr(torch, self.dtype))

        x = moved(torch.randn(*[] if self.is_cell else [self.steps], self.batch, self.input))
        state = None
        if self.is_cell or self.steps == 1 or self.sequences == "reset":  # these callers carry a state
            lead = () if self.is_cell else (self.layers * (1 + self.bidirectional),)
            h, c = moved(torch.randn(2, *lead, self.batch, self.hidden).tanh())
            state = (h[..., : self.width].contiguous(), c) if self.cell.startswith("LSTM") else h
        lengths = torch.randint(min(self.shortest, self.steps), self.steps + 1, (self.batch,))
        reset = (torch.rand(self.steps, self.batch) < self.reset_rate).to(device)
        return Inputs(x, state, lengths, reset)


@dataclass(frozen=True)
class Inputs:
    padded: Tensor
    state: Any
    lengths: Tensor
    reset: Tensor

    def call(self, sequences: str) -> tuple[tuple[Any, Any], dict[str, Tensor]]:
        """The arguments and keywords of a call."""
        if sequences == "packed":
            return (pack_padded_sequence(self.padded, self.lengths, enforce_sorted=False), self.state), {}
        keywords = {} if sequences == "full" else {sequences: getattr(self, sequences).to(self.padded.device)}
        return (self.padded, self.state), keywords
