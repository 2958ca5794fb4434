"""The Elman RNN.

h' = tanh(a) or relu(a), where a = W_ih x + b_ih + W_hh h + b_hh
"""

from torch import Tensor

from .cell import Cell, Math, OnnxNode, Stage, State, Values, Weights, recurrent_product


def tanh_equations(x: Tensor, state: State, w: Weights, mask: Tensor | None = None) -> tuple[State, State]:
    a = x + recurrent_product(state[0], mask, w.w_hh, w.b_hh)
    return (a.tanh(),), (a,)


def tanh_step(math: Math, pre: Values, peep: Values, state: Values) -> Values:
    return (math.tanh(pre[0]),), pre


def tanh_gradient(math: Math, pre: Values, peep: Values, state: Values, d_new: Values) -> Values:
    return (d_new[0] * math.tanh_slope(pre[0]),), (), (0.0,)


TANH_RNN = Cell(
    "rnn_tanh",
    gate_names=("a",),
    state_names=("h",),
    equations=tanh_equations,
    stages=(Stage(tanh_step, tanh_gradient, gates=1),),
    saturating_slots=(0,),
    torch_operator="rnn_tanh",
    onnx=OnnxNode("RNN", gate_order=(0,)),
)


def relu_equations(x: Tensor, state: State, w: Weights, mask: Tensor | None = None) -> tuple[State, State]:
    a = x + recurrent_product(state[0], mask, w.w_hh, w.b_hh)
    return (a.relu(),), (a,)


def relu_step(math: Math, pre: Values, peep: Values, state: Values) -> Values:
    """Not a maximum, which would turn NaN into 0."""
    return (math.where(pre[0] < 0.0, 0.0, pre[0]),), pre


def relu_gradient(math: Math, pre: Values, peep: Values, state: Values, d_new: Values) -> Values:
    return (math.where(pre[0] <= 0.0, 0.0, d_new[0]),), (), (0.0,)


RELU_RNN = Cell(
    "rnn_relu",
    gate_names=("a",),
    state_names=("h",),
    equations=relu_equations,
    stages=(Stage(relu_step, relu_gradient, gates=1),),
    torch_operator="rnn_relu",
    onnx=OnnxNode("RNN", gate_order=(0,), activations=("Relu",)),
)


def rnn_cell_for(nonlinearity: str) -> Cell:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"Unknown nonlinearity '{nonlinearity}'. Select from 'tanh' or 'relu'.")
    return TANH_RNN if nonlinearity == "tanh" else RELU_RNN
