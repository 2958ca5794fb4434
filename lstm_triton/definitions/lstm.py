"""The LSTM.

c' = f * c + i * g
h' = o * tanh(c')

Peepholes show c to i and f, and c' to o.
"""

from dataclasses import replace

from torch import Tensor

from .cell import Cell, Math, OnnxNode, Stage, State, Value, Values, Weights, recurrent_product


def equations(x: Tensor, state: State, w: Weights, mask: Tensor | None = None) -> tuple[State, State]:
    h, c = state
    i, f, g, o = (x + recurrent_product(h, mask, w.w_hh, w.b_hh)).chunk(4, -1)
    if w.peephole is not None:
        w_ci, w_cf, w_co = w.peephole.chunk(3)
        i, f = i + w_ci * c, f + w_cf * c
    i, f, g = i.sigmoid(), f.sigmoid(), g.tanh()
    c = f * c + i * g
    o = (o if w.peephole is None else o + w_co * c).sigmoid()
    return (o * c.tanh(), c), (i, f, g, o)


def _gates(math: Math, pre: Values, peep: Values, c_before: Value) -> Values:
    i, f, g, o = pre
    if len(peep) > 0:
        i += peep[0] * c_before
        f += peep[1] * c_before
    i, not_i = math.sigmoid_pair(i)
    f, not_f = math.sigmoid_pair(f)
    g = math.tanh(g)
    c = math.keep(f, not_f, c_before) + i * g
    if len(peep) > 0:
        o += peep[2] * c
    o, not_o = math.sigmoid_pair(o)
    return (i, f, g, o), (not_i, not_f, not_o), c


def step(math: Math, pre: Values, peep: Values, state: Values) -> Values:
    gates, _, c = _gates(math, pre, peep, state[1])
    return (gates[3] * math.tanh(c), c), gates


def gradient(math: Math, pre: Values, peep: Values, state: Values, d_new: Values) -> Values:
    c_before = state[1]
    gates, complements, c = _gates(math, pre, peep, c_before)
    i, f, g, o = gates
    not_i, not_f, not_o = complements
    dh, dc = d_new
    do = dh * (math.tanh(c) * o * not_o)
    dc += dh * (o * math.tanh_slope(c))
    if len(peep) > 0:
        dc += do * peep[2]
    di, df, dg = dc * (g * i * not_i), dc * (c_before * f * not_f), dc * (i * math.tanh_slope(pre[2]))
    dc = math.keep(f, not_f, dc)
    if len(peep) > 0:
        dc += di * peep[0] + df * peep[1]
    d_peep = (di * c_before, df * c_before, do * c) if len(peep) > 0 else ()
    return (di, df, dg, do), d_peep, (0.0, dc)


LSTM = Cell(
    "lstm",
    gate_names=("i", "f", "g", "o"),
    state_names=("h", "c"),
    equations=equations,
    stages=(Stage(step, gradient, gates=4),),
    can_project=True,
    saturating_slots=(0, 1, 3),
    torch_operator="lstm",
    onnx=OnnxNode("LSTM", gate_order=(0, 3, 1, 2), peephole_order=(0, 2, 1)),
)
PEEPHOLE_LSTM = replace(LSTM, name="lstm_peephole", peepholes=3, torch_operator=None, option="peephole=True")


def lstm_cell_for(peephole: bool) -> Cell:
    return PEEPHOLE_LSTM if peephole else LSTM
