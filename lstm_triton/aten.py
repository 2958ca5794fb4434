"""PyTorch's own recurrent operators, for the calls that they can express."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .kernels.call import Call, Results, Weights
from .reference import initial_state

STOCK_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")  # also the operators' names


def expresses(cell: str, lengths: Tensor | None = None, reset: Tensor | None = None, trace: bool = False) -> bool:
    return cell in STOCK_CELLS and lengths is None and reset is None and not trace


def stack(
    cell: str,
    x: Tensor,
    batch_sizes: Tensor | None,
    state: Sequence[Tensor],
    weights: Sequence[Weights],
    directions: int,
    dropout: float,
    training: bool,
) -> tuple[Tensor, ...]:
    """All the layers at once, on time-major or packed input. Returns y and the final states."""
    flat = [tensor for each in weights for tensor in each if tensor is not None]
    hx = list(state) if cell == "lstm" else state[0]
    options = weights[0].b_ih is not None, len(weights) // directions, dropout, training, directions == 2
    operator = getattr(torch, cell)
    if batch_sizes is None:
        return tuple(operator(x, hx, flat, *options, False))
    return tuple(operator(x, batch_sizes, hx, flat, *options))


def layer(call: Call) -> Results:
    state = initial_state(call)
    if not call.is_cell_step:
        training = torch.is_grad_enabled()  # cuDNN has no backward otherwise
        return Results(*stack(call.cell, call.x, None, state, call.weights, len(call.weights), 0.0, training))
    if call.cell == "lstm":
        return Results(None, *torch.lstm_cell(call.x, state, *call.weights[0][:4]))
    return Results(None, getattr(torch, f"{call.cell}_cell")(call.x, state[0], *call.weights[0][:4]))
