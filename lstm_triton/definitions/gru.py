"""The GRU.

h' = (1 - z) * n + z * h
n = tanh(W_in x + b_in + r * (W_hn h + b_hn))    in PyTorch's form
n = tanh(W_in x + b_in + W_hn (r * h) + b_hn)    in the textbook's, which takes two matmuls in a row
"""

from torch import Tensor

from .cell import Cell, Math, OnnxNode, Stage, State, Value, Values, Weights, recurrent_product


def equations(x: Tensor, state: State, w: Weights, mask: Tensor | None = None) -> tuple[State, State]:
    (h,) = state
    x_r, x_z, x_n = x.chunk(3, -1)
    h_r, h_z, h_n = recurrent_product(h, mask, w.w_hh, w.b_hh).chunk(3, -1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    return ((1 - z) * n + z * h,), (r, z, n)


def _blend(math: Math, z: Value, n: Value, h: Value) -> Values:
    """h', z and n, from the pre-activations of z and n."""
    z, not_z = math.sigmoid_pair(z)
    n = math.tanh(n)
    return math.keep(z, not_z, h) + not_z * n, z, n


def _blend_gradient(math: Math, z: Value, n: Value, h: Value, dh: Value) -> Values:
    z, not_z = math.sigmoid_pair(z)
    return dh * ((h - math.tanh(n)) * z * not_z), dh * (not_z * math.tanh_slope(n)), math.keep(z, not_z, dh)


def step(math: Math, pre: Values, peep: Values, state: Values) -> Values:
    r = math.sigmoid(pre[0])
    h, z, n = _blend(math, pre[1], pre[2] + r * pre[3], state[0])
    return (h,), (r, z, n)


def gradient(math: Math, pre: Values, peep: Values, state: Values, d_new: Values) -> Values:
    r, not_r = math.sigmoid_pair(pre[0])
    dz, dn, dh = _blend_gradient(math, pre[1], pre[2] + r * pre[3], state[0], d_new[0])
    return (dn * (pre[3] * r * not_r), dz, dn, dn * r), (), (dh,)


GRU = Cell(
    "gru",
    gate_names=("r", "z", "n"),
    state_names=("h",),
    equations=equations,
    stages=(Stage(step, gradient, gates=3),),
    splits_last_gate=True,
    gradient_reads_output=True,
    saturating_slots=(0, 1),
    torch_operator="gru",
    onnx=OnnxNode("GRU", gate_order=(1, 0, 2), attributes={"linear_before_reset": 1}),
)


def textbook_equations(x: Tensor, state: State, w: Weights, mask: Tensor | None = None) -> tuple[State, State]:
    (h,) = state
    x_r, x_z, x_n = (x if w.b_hh is None else x + w.b_hh).chunk(3, -1)
    w_r, w_z, w_n = w.w_hh.chunk(3)
    r, z = (x_r + recurrent_product(h, mask, w_r)).sigmoid(), (x_z + recurrent_product(h, mask, w_z)).sigmoid()
    n = (x_n + recurrent_product(r * h, mask, w_n)).tanh()
    return ((1 - z) * n + z * h,), (r, z, n)


def gates_step(math: Math, pre: Values, peep: Values, state: Values) -> Values:
    """Hands on r * h, the next matmul's operand, with h and z's pre-activation."""
    r = math.sigmoid(pre[0])
    return (r * state[0], state[0], pre[1]), (r, math.sigmoid(pre[1]))


def gates_gradient(math: Math, pre: Values, peep: Values, state: Values, d_new: Values) -> Values:
    r, not_r = math.sigmoid_pair(pre[0])
    d_rh, dh, dz = d_new
    return (d_rh * (state[0] * r * not_r), dz), (), (dh + d_rh * r, 0.0, 0.0)


def candidate_step(math: Math, pre: Values, peep: Values, state: Values) -> Values:
    h, _, n = _blend(math, state[2], pre[0], state[1])
    return (h, 0.0, 0.0), (n,)


def candidate_gradient(math: Math, pre: Values, peep: Values, state: Values, d_new: Values) -> Values:
    dz, dn, dh = _blend_gradient(math, state[2], pre[0], state[1], d_new[0])
    return (dn,), (), (0.0, dh, dz)


TEXTBOOK_GRU = Cell(
    "gru_reset_before",
    gate_names=("r", "z", "n"),
    state_names=("h",),
    equations=textbook_equations,
    stages=(Stage(gates_step, gates_gradient, gates=2), Stage(candidate_step, candidate_gradient, gates=1)),
    scratch_states=2,
    gradient_reads_output=True,
    saturating_slots=(0, 1),
    onnx=OnnxNode("GRU", gate_order=(1, 0, 2), attributes={"linear_before_reset": 0}),
    option="reset_after=False",
)


def gru_cell_for(reset_after: bool) -> Cell:
    return GRU if reset_after else TEXTBOOK_GRU
