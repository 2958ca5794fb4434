"""Adding a built-in cell, as docs/contributing.md describes it. This one has an update gate and nothing else.

h' = z * h + (1 - z) * n, where z = sigmoid(a_z), n = tanh(a_n) and a = W_ih x + b_ih + W_hh h + b_hh
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear

from lstm_triton.definitions import CELLS
from lstm_triton.definitions.cell import Cell, Math, Stage, State, Values, Weights
from lstm_triton.modules import FusedLayer


def equations(x: Tensor, state: State, w: Weights) -> tuple[State, State]:
    a_z, a_n = (x + linear(state[0], w.w_hh, w.b_hh)).chunk(2, -1)
    z, n = a_z.sigmoid(), a_n.tanh()
    return (z * state[0] + (1 - z) * n,), (z, n)


def step(math: Math, pre: Values, peep: Values, state: Values) -> Values:
    z, rest = math.sigmoid_pair(pre[0])
    n = math.tanh(pre[1])
    return (math.keep(z, rest, state[0]) + rest * n,), (z, n)


def gradient(math: Math, pre: Values, peep: Values, state: Values, d_new: Values) -> Values:
    z, rest = math.sigmoid_pair(pre[0])
    d_z = d_new[0] * (state[0] - math.tanh(pre[1])) * z * rest
    d_n = d_new[0] * rest * math.tanh_slope(pre[1])
    return (d_z, d_n), (), (math.keep(z, rest, d_new[0]),)


UPDATE_GATE = Cell(
    "update_gate",
    gate_names=("z", "n"),
    state_names=("h",),
    equations=equations,
    stages=(Stage(step, gradient, gates=2),),
    gradient_reads_output=True,
    option="update gate",
)
CELLS[UPDATE_GATE.name] = UPDATE_GATE


class UpdateGateRNN(FusedLayer[Tensor], nn.RNN):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name, one_gate in list(self.named_parameters()):
            setattr(self, name, nn.Parameter(one_gate.new_empty(2 * self.hidden_size, *one_gate.shape[1:])))
        self.reset_parameters()

    def flatten_parameters(self) -> None:
        """cuDNN has no layout for these weights."""

    def _cell(self) -> Cell:
        return UPDATE_GATE
