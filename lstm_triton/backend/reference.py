"""A cell's equations in a plain PyTorch loop: slow, readable, and differentiable in every way that PyTorch offers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..call import Call, Result, Sequences, Signature, Trace
from ..definitions.cell import Cell, State, Weights
from .layers import layer_by_layer, without_autocast

NAME = "reference"


def obstacle(signature: Signature) -> str | None:
    return None


def within(lengths: Tensor, steps: int) -> Tensor:
    """[steps, batch, 1]: true where a step is not padding."""
    return (torch.arange(steps, device=lengths.device)[:, None] < lengths)[..., None]


def _step(cell: Cell, from_input: Tensor, state: State, w: Weights) -> tuple[State, State]:
    (output, *others), gates = cell.equations(from_input, state, w)
    return (output if w.w_hr is None else linear(output, w.w_hr), *others), gates


def _direction(call: Call, w: Weights, reverse: bool, state: State) -> tuple[State, list[Tensor]]:
    """The final state, and every step's output. For a trace, also its gates and then its other states."""
    s, lengths, steps = call.signature, call.sequences.lengths, call.x.shape[0]
    x, reset = call.x, None if call.sequences.reset is None else call.sequences.reset[..., None]
    active = None if lengths is None else within(lengths, steps)
    if active is not None:  # padding may hold NaN, which would reach W_ih's gradient
        x, reset = torch.where(active, x, 0), None if reset is None else reset & active
    from_input = linear(x, w.w_ih, w.b_ih).unbind()
    history: list[State] = [()] * steps
    for t in reversed(range(steps)) if reverse else range(steps):
        if reset is not None:
            changing = s.cell.output + 1 if s.cell.output else len(state)  # a mask stays
            state = (*(torch.where(reset[t], 0, each) for each in state[:changing]), *state[changing:])
        new, gates = _step(s.cell, from_input[t], state, w)
        state = new if active is None else tuple(torch.where(active[t], *pair) for pair in zip(new, state, strict=True))
        output = new[0 if s.projected else s.cell.output]
        history[t] = (output, torch.cat(gates, -1).detach(), *new[1:]) if s.trace else (output,)
    stacked = [torch.stack(values) for values in zip(*history, strict=True)]
    return state, stacked if active is None else [torch.where(active, values, 0) for values in stacked]


def _padded(call: Call) -> tuple[list[Tensor], list[Tensor]]:
    """The final states; and y, with the gates and any other states for a trace."""
    initial = call.states_or_zeros()
    found = [
        _direction(call, w, direction == 1, tuple(each[direction] for each in initial))
        for direction, w in enumerate(call.named_weights())
    ]
    final = [torch.stack(each) for each in zip(*[state for state, _ in found], strict=True)]
    parts = [[rows[0] for _, rows in found]]
    if call.signature.trace:
        parts += [[rows[1] for _, rows in found], [each for _, rows in found for each in rows[2:]]]
    return final, [torch.cat(each, -1) for each in parts if each]


def _packed(call: Call) -> tuple[list[Tensor], list[Tensor]]:
    """Pad, run, and pack again."""
    lengths, offsets, order = call.sequences.lengths, call.sequences.offsets, call.sequences.order
    active = within(lengths, len(offsets))[..., 0]
    rows = torch.where(active, offsets[:, None] + torch.arange(len(lengths), device=lengths.device), 0)
    states = call.states if order is None else [each[:, order] for each in call.states]
    final, padded = _padded(call._replace(x=call.x[rows], states=states, sequences=Sequences(lengths=lengths)))
    return final if order is None else [each[:, order.argsort()] for each in final], [each[active] for each in padded]


def run_layer(call: Call) -> Result:
    s = call.signature
    if s.dtype.itemsize < 4:  # like the kernels, carry the state in float32
        states, weights = ([each.float() for each in group] for group in (call.states, call.weights))
        call = call._replace(
            signature=s._replace(state_dtype=torch.float32), x=call.x.float(), states=states, weights=weights
        )
    with without_autocast(call):
        if s.is_cell:
            w = call.named_weights()[0]
            state = _step(s.cell, linear(call.x, w.w_ih, w.b_ih), tuple(call.states_or_zeros()), w)[0]
            return Result(None, [each.to(s.state_dtype) for each in state])
        final, rows = _packed(call) if s.packed else _padded(call)
    y, *traced = (each.to(s.dtype) for each in rows)
    other_states: Any = traced[1] if len(traced) > 1 else None
    return Result(y, [each.to(s.state_dtype) for each in final], [Trace(traced[0], y, other_states)] if s.trace else ())


def run(call: Call) -> Result:
    return layer_by_layer(run_layer, call)
