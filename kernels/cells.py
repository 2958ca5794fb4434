"""Each cell's step and step gradient, for both kernel families. Everything is float32.

    step(pre, peep, state, EXACT)             -> new state, activated gates
    gradient(pre, peep, state, d_new, EXACT)  -> d_pre, d_peep, d_state

`pre` holds the pre-activations with their biases, `peep` the peephole weights and `state` the state before the step.
`d_state` leaves out the path through the recurrent matmul, which the kernels add.
"""

import triton
import triton.language as tl

from .activations import keep, sigmoid, sigmoid_pair, tanh, tanh_slope


@triton.jit
def _lstm_gates(pre: tl.tuple, peep: tl.tuple, c_before: tl.tensor, EXACT: tl.constexpr) -> tl.tuple:
    """c' = f * c + i * g. Peepholes show c to i and f, and c' to o."""
    i, f, g, o = pre
    if len(peep) > 0:
        i += peep[0] * c_before
        f += peep[1] * c_before
    i, not_i = sigmoid_pair(i)
    f, not_f = sigmoid_pair(f)
    g = tanh(g, EXACT)
    c = keep(f, not_f, c_before, EXACT) + i * g
    if len(peep) > 0:
        o += peep[2] * c
    o, not_o = sigmoid_pair(o)
    return (i, f, g, o), (not_i, not_f, not_o), c


@triton.jit
def lstm(pre: tl.tuple, peep: tl.tuple, state: tl.tuple, EXACT: tl.constexpr) -> tl.tuple:
    """h' = o * tanh(c')"""
    gates, _, c = _lstm_gates(pre, peep, state[1], EXACT)
    return (gates[3] * tanh(c, EXACT), c), gates


@triton.jit
def lstm_gradient(pre: tl.tuple, peep: tl.tuple, state: tl.tuple, d_new: tl.tuple, EXACT: tl.constexpr) -> tl.tuple:
    c_before = state[1]
    gates, complements, c = _lstm_gates(pre, peep, c_before, EXACT)
    i, f, g, o = gates
    not_i, not_f, not_o = complements
    dh, dc = d_new
    do = dh * (tanh(c, EXACT) * o * not_o)
    dc += dh * (o * tanh_slope(c))
    if len(peep) > 0:
        dc += do * peep[2]
    di, df, dg = dc * (g * i * not_i), dc * (c_before * f * not_f), dc * (i * tanh_slope(pre[2]))
    dc = keep(f, not_f, dc, EXACT)
    d_peep = ()
    if len(peep) > 0:
        dc += di * peep[0] + df * peep[1]
        d_peep = (di * c_before, df * c_before, do * c)
    return (di, df, dg, do), d_peep, (0.0, dc)


@triton.jit
def _blend(z: tl.tensor, n: tl.tensor, h: tl.tensor, EXACT: tl.constexpr) -> tl.tuple:
    """h' = (1 - z) * n + z * h, from the pre-activations of z and n. Returns h', z and n."""
    z, not_z = sigmoid_pair(z)
    n = tanh(n, EXACT)
    return keep(z, not_z, h, EXACT) + not_z * n, z, n


@triton.jit
def _blend_gradient(z: tl.tensor, n: tl.tensor, h: tl.tensor, dh: tl.tensor, EXACT: tl.constexpr) -> tl.tuple:
    z, not_z = sigmoid_pair(z)
    return dh * ((h - tanh(n, EXACT)) * z * not_z), dh * (not_z * tanh_slope(n)), keep(z, not_z, dh, EXACT)


@triton.jit
def gru(pre: tl.tuple, peep: tl.tuple, state: tl.tuple, EXACT: tl.constexpr) -> tl.tuple:
    """n = tanh(W_in x + b_in + r * (W_hn h + b_hn))"""
    r = sigmoid(pre[0])
    h, z, n = _blend(pre[1], pre[2] + r * pre[3], state[0], EXACT)
    return (h,), (r, z, n)


@triton.jit
def gru_gradient(pre: tl.tuple, peep: tl.tuple, state: tl.tuple, d_new: tl.tuple, EXACT: tl.constexpr) -> tl.tuple:
    r, not_r = sigmoid_pair(pre[0])
    dz, dn, dh = _blend_gradient(pre[1], pre[2] + r * pre[3], state[0], d_new[0], EXACT)
    return (dn * (pre[3] * r * not_r), dz, dn, dn * r), (), (dh,)


@triton.jit
def gru_gates(pre: tl.tuple, peep: tl.tuple, state: tl.tuple, EXACT: tl.constexpr) -> tl.tuple:
    """The textbook GRU's first stage. It hands on r * h, the next matmul's operand, with h and z's pre-activation."""
    r = sigmoid(pre[0])
    return (r * state[0], state[0], pre[1]), (r, sigmoid(pre[1]))


@triton.jit
def gru_gates_gradient(
    pre: tl.tuple, peep: tl.tuple, state: tl.tuple, d_new: tl.tuple, EXACT: tl.constexpr
) -> tl.tuple:
    r, not_r = sigmoid_pair(pre[0])
    d_rh, dh, dz = d_new
    return (d_rh * (state[0] * r * not_r), dz), (), (dh + d_rh * r, 0.0, 0.0)


@triton.jit
def gru_candidate(pre: tl.tuple, peep: tl.tuple, state: tl.tuple, EXACT: tl.constexpr) -> tl.tuple:
    """Its second stage: n = tanh(W_in x + b_in + W_hn (r * h) + b_hn)"""
    h, _, n = _blend(state[2], pre[0], state[1], EXACT)
    return (h, 0.0, 0.0), (n,)


@triton.jit
def gru_candidate_gradient(
    pre: tl.tuple, peep: tl.tuple, state: tl.tuple, d_new: tl.tuple, EXACT: tl.constexpr
) -> tl.tuple:
    dz, dn, dh = _blend_gradient(state[2], pre[0], state[1], d_new[0], EXACT)
    return (dn,), (), (0.0, dh, dz)


@triton.jit
def rnn_tanh(pre: tl.tuple, peep: tl.tuple, state: tl.tuple, EXACT: tl.constexpr) -> tl.tuple:
    return (tanh(pre[0], EXACT),), pre


@triton.jit
def rnn_tanh_gradient(pre: tl.tuple, peep: tl.tuple, state: tl.tuple, d_new: tl.tuple, EXACT: tl.constexpr) -> tl.tuple:
    return (d_new[0] * tanh_slope(pre[0]),), (), (0.0,)


@triton.jit
def rnn_relu(pre: tl.tuple, peep: tl.tuple, state: tl.tuple, EXACT: tl.constexpr) -> tl.tuple:
    """Not tl.maximum, which would turn NaN into 0."""
    return (tl.where(pre[0] < 0.0, 0.0, pre[0]),), pre


@triton.jit
def rnn_relu_gradient(pre: tl.tuple, peep: tl.tuple, state: tl.tuple, d_new: tl.tuple, EXACT: tl.constexpr) -> tl.tuple:
    return (tl.where(pre[0] <= 0.0, 0.0, d_new[0]),), (), (0.0,)


FORMULAS = {
    "lstm": (lstm, lstm_gradient),
    "gru": (gru, gru_gradient),
    "gru_gates": (gru_gates, gru_gates_gradient),
    "gru_candidate": (gru_candidate, gru_candidate_gradient),
    "rnn_tanh": (rnn_tanh, rnn_tanh_gradient),
    "rnn_relu": (rnn_relu, rnn_relu_gradient),
}
