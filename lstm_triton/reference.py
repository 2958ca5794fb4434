"""The equations in plain PyTorch: slow, readable, and differentiable in every way that PyTorch offers."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from .kernels.arguments import Sequences
from .kernels.call import Call, Results, Weights, map_present

State = tuple[Tensor, ...]
# (W_ih x + b_ih, state, weights) -> (new state, gates)
Step = Callable[[Tensor, State, Weights], tuple[State, State]]


def lstm_step(x: Tensor, state: State, w: Weights) -> tuple[State, State]:
    h, c = state
    i, f, g, o = (x + linear(h, w.w_hh, w.b_hh)).chunk(4, -1)
    if w.peephole is not None:
        w_ci, w_cf, w_co = w.peephole.chunk(3)
        i, f = i + w_ci * c, f + w_cf * c
    i, f, g = i.sigmoid(), f.sigmoid(), g.tanh()
    c = f * c + i * g
    o = (o if w.peephole is None else o + w_co * c).sigmoid()
    h = o * c.tanh()
    return (h if w.w_hr is None else linear(h, w.w_hr), c), (i, f, g, o)


def gru_step(x: Tensor, state: State, w: Weights) -> tuple[State, State]:
    (h,) = state
    x_r, x_z, x_n = x.chunk(3, -1)
    h_r, h_z, h_n = linear(h, w.w_hh, w.b_hh).chunk(3, -1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    return ((1 - z) * n + z * h,), (r, z, n)


def gru_reset_before_step(x: Tensor, state: State, w: Weights) -> tuple[State, State]:
    (h,) = state
    x_r, x_z, x_n = (x if w.b_hh is None else x + w.b_hh).chunk(3, -1)
    w_r, w_z, w_n = w.w_hh.chunk(3)
    r, z = (x_r + linear(h, w_r)).sigmoid(), (x_z + linear(h, w_z)).sigmoid()
    n = (x_n + linear(r * h, w_n)).tanh()
    return ((1 - z) * n + z * h,), (r, z, n)


def _rnn_step(activation: Callable[[Tensor], Tensor]) -> Step:
    def step(x: Tensor, state: State, w: Weights) -> tuple[State, State]:
        a = x + linear(state[0], w.w_hh, w.b_hh)
        return (activation(a),), (a,)

    return step


STEPS: dict[str, Step] = {
    "lstm": lstm_step,
    "lstm_peephole": lstm_step,
    "gru": gru_step,
    "gru_reset_before": gru_reset_before_step,
    "rnn_tanh": _rnn_step(torch.tanh),
    "rnn_relu": _rnn_step(torch.relu),
}


def within(lengths: Tensor, steps: int) -> Tensor:
    """[steps, batch, 1]: true where a step is not padding."""
    return (torch.arange(steps, device=lengths.device)[:, None] < lengths)[..., None]


def initial_state(call: Call) -> State:
    w, batch = call.weights[0], call.batch
    lead = (batch,) if call.is_cell_step else (len(call.weights), batch)
    h = call.x.new_zeros(*lead, w.w_hh.shape[1]) if call.h0 is None else call.h0
    if not call.cell.startswith("lstm"):
        return (h,)
    return h, call.x.new_zeros(*lead, call.hidden) if call.c0 is None else call.c0


def _direction(call: Call, direction: int, state: State) -> Results:
    w, (lengths, _, reset), steps = call.weights[direction], call.sequences, call.x.shape[0]
    active = None if lengths is None else within(lengths, steps)
    if reset is not None:
        reset = reset[..., None] if active is None else reset[..., None] & active
    x = linear(call.x, w.w_ih, w.b_ih).unbind()
    history: list[State] = [()] * steps
    for t in reversed(range(steps)) if direction else range(steps):
        if reset is not None:
            state = tuple(torch.where(reset[t], 0, s) for s in state)
        new, gates = STEPS[call.cell](x[t], state, w)
        state = new if active is None else tuple(torch.where(active[t], n, s) for n, s in zip(new, state, strict=True))
        history[t] = (new[0], torch.cat(gates, -1).detach(), *new[1:]) if call.trace else new[:1]
    stacked = [torch.stack(values) for values in zip(*history, strict=True)]
    y, *trace = stacked if active is None else [torch.where(active, values, 0) for values in stacked]
    return Results(y, state[0], state[1] if len(state) == 2 else None, *trace)


def _packed(call: Call, lengths: Tensor, offsets: Tensor) -> Results:
    """Pad, run, and pack again."""
    active = within(lengths, len(offsets))[..., 0]
    rows = torch.where(active, offsets[:, None] + torch.arange(len(lengths), device=lengths.device), 0)
    x = torch.where(active[..., None], call.x[rows], 0)
    padded = layer(call._replace(x=x, sequences=Sequences(lengths, None, None)))
    y, gates, cells = (None if each is None else each[active] for each in (padded.y, padded.gates, padded.cells))
    return Results(y, padded.h_n, padded.c_n, gates, cells)


def layer(call: Call) -> Results:
    """One layer, in one or both directions. Padding in x must be finite."""
    if call.x.element_size() < 4:  # like the kernels, carry the state in float32
        return Results(*map_present(lambda each: each.to(call.x.dtype), layer(call.map(Tensor.float))))
    lengths, offsets, _ = call.sequences
    if lengths is not None and offsets is not None:
        return _packed(call, lengths, offsets)
    state = initial_state(call)
    if call.is_cell_step:
        w = call.weights[0]
        return Results(None, *STEPS[call.cell](linear(call.x, w.w_ih, w.b_ih), state, w)[0])
    each = [_direction(call, d, tuple(s[d] for s in state)) for d in range(len(call.weights))]
    y, h_n, c_n, gates, cells, *_ = zip(*each, strict=True)
    return Results(
        torch.cat(y, -1),
        torch.stack(h_n),
        None if c_n[0] is None else torch.stack(c_n),
        None if gates[0] is None else torch.cat(gates, -1),
        None if cells[0] is None else torch.cat(cells, -1),
    )
