"""Cells for `Recurrent`. They are plain PyTorch, and get no special treatment: copy one, and change it.

Each takes `(x, state)` and returns the new state. `initial_state(batch)` gives the one to start from.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

__all__ = ["SLSTM", "LayerNormGRU", "LayerNormLSTM", "LiGRU", "Zoneout"]


class _Cell(nn.Module):
    def __init__(self, input_size: int, hidden_size: int, states: int) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.states = input_size, hidden_size, states

    def initial_state(self, batch: int) -> Any:
        """Zeros, of the parameters' type and on their device."""
        zeros = next(self.parameters()).new_zeros(self.states, batch, self.hidden_size).unbind()
        return zeros if self.states > 1 else zeros[0]


class LayerNormLSTM(_Cell):
    """An LSTM with one layer norm over all its gates, and one on c where it enters h. The state is (h, c)."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, states=2)
        self.from_input = nn.Linear(input_size, 4 * hidden_size, bias=False)
        self.from_state = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        self.gate_norm = nn.LayerNorm(4 * hidden_size)
        self.cell_norm = nn.LayerNorm(hidden_size)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        h, c = state
        i, f, g, o = self.gate_norm(self.from_input(x) + self.from_state(h)).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * self.cell_norm(c).tanh(), c


class LayerNormGRU(_Cell):
    """A GRU with one layer norm over its product with [x, h]. The state is h."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, states=1)
        self.linear = nn.Linear(input_size + hidden_size, 3 * hidden_size, bias=False)
        self.norm = nn.LayerNorm(3 * hidden_size)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        r, z, n = self.norm(self.linear(torch.cat([x, h], -1))).chunk(3, -1)
        z = z.sigmoid()
        return z * h + (1 - z) * (r.sigmoid() * n).tanh()


class SLSTM(_Cell):
    """xLSTM's sLSTM: an exponential input gate, and recurrent weights that connect only the units of a head.

    The state is (h, c, n, m). n normalises c, and both are kept divided by exp(m), so that they cannot overflow.
    """

    def __init__(self, input_size: int, hidden_size: int, heads: int = 1) -> None:
        super().__init__(input_size, hidden_size, states=4)
        if heads < 1 or hidden_size % heads:
            raise ValueError(f"heads must divide hidden_size, got {heads} and {hidden_size}")
        self.heads, units = heads, hidden_size // heads
        self.from_input = nn.Linear(input_size, 4 * hidden_size)  # by head, then by gate
        self.recurrent = nn.Parameter(torch.empty(heads, 4 * units, units).uniform_(-1, 1) / math.sqrt(units))

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        h, c, n, m = (each.unflatten(1, (self.heads, -1)) for each in state)
        from_input = self.from_input(x).unflatten(1, (self.heads, -1))
        i, f, z, o = (from_input + torch.einsum("bhu,hgu->bhg", h, self.recurrent)).chunk(4, -1)
        f = logsigmoid(f) + m
        m = torch.where(n == 0, i, torch.maximum(i, f))  # from a zero state, there is nothing to forget
        i, f = (i - m).exp(), (f - m).clamp(max=0).exp()
        c, n = f * c + i * z.tanh(), f * n + i
        return tuple(each.flatten(1) for each in (o.sigmoid() * c / n, c, n, m))


class LiGRU(_Cell):
    """The light GRU: no reset gate, a ReLU, and a layer norm on the input's product. The state is h.

    `mask`, such as one draw of dropout for the whole sequence, multiplies the candidate.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, states=1)
        self.from_input = nn.Linear(input_size, 2 * hidden_size, bias=False)
        self.from_state = nn.Linear(hidden_size, 2 * hidden_size, bias=False)
        self.norm = nn.LayerNorm(2 * hidden_size)

    def forward(self, x: Tensor, h: Tensor, mask: Tensor | float = 1.0) -> Tensor:
        z, candidate = (self.norm(self.from_input(x)) + self.from_state(h)).chunk(2, -1)
        z = z.sigmoid()
        return z * h + (1 - z) * (candidate.relu() * mask)


class Zoneout(nn.Module):
    """Around a cell that returns its new state. In training, each unit keeps its old value with probability `p`.

    In evaluation it takes that mean. `p` is one number, or one for each state.
    """

    def __init__(self, cell: nn.Module, p: float | tuple[float, ...]) -> None:
        super().__init__()
        if not all(0 <= each <= 1 for each in (p if isinstance(p, tuple | list) else (p,))):
            raise ValueError(f"p must be a probability, from 0 to 1, got {p}")
        self.cell, self.p = cell, p

    def initial_state(self, batch: int) -> Any:
        return self.cell.initial_state(batch)  # type: ignore[operator]

    def _mix(self, old: Tensor, new: Tensor, p: float) -> Tensor:
        if not self.training:
            return p * old + (1 - p) * new
        return torch.where(torch.rand_like(old, dtype=torch.float32) < p, old, new)

    def forward(self, x: Any, state: Any, *constants: Any) -> Any:
        new = self.cell(x, state, *constants)
        olds, news = ((state,), (new,)) if isinstance(state, Tensor) else (state, new)
        rates = self.p if isinstance(self.p, tuple | list) else (self.p,) * len(olds)
        if len(rates) != len(olds):
            raise ValueError(f"p has {len(rates)} rates, and the cell {len(olds)} states")
        if len(news) != len(olds) or not all(isinstance(each, Tensor) for each in news):
            raise TypeError("Zoneout takes a cell that returns only its new state, not (output, state)")
        mixed = tuple(self._mix(*each) for each in zip(olds, news, rates, strict=True))
        return mixed[0] if isinstance(state, Tensor) else mixed
