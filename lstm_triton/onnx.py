"""A layer as one of ONNX's own recurrent nodes, during `torch.onnx.export`."""

from typing import Any

import torch
from torch import Tensor

from . import reference
from .kernels.call import Call, Results

# The operator, our gates in its order, and its attributes.
_NODES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "lstm": ("LSTM", (0, 3, 1, 2), {}),
    "lstm_peephole": ("LSTM", (0, 3, 1, 2), {}),
    "gru": ("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "gru_reset_before": ("GRU", (1, 0, 2), {"linear_before_reset": 0}),
    "rnn_tanh": ("RNN", (0,), {}),
    "rnn_relu": ("RNN", (0,), {}),
}
_PEEPHOLE_ORDER = (0, 2, 1)


def _reordered(tensors: list[Any], order: tuple[int, ...]) -> Tensor:
    """The directions stacked, with their gates in `order`."""
    gates = torch.stack(tensors).chunk(len(order), 1)
    return torch.cat([gates[index] for index in order], 1)


def layer(call: Call) -> Results:
    (lengths, offsets, reset), steps, batch, first = call.sequences, call.steps, call.batch, call.weights[0]
    if call.trace or offsets is not None or reset is not None or first.w_hr is not None:
        return reference.layer(call)  # ONNX has no node for these, so the loop is unrolled
    (operator, order, attributes), directions = _NODES[call.cell], len(call.weights)
    attributes = {
        **attributes,
        "hidden_size": call.hidden,
        "direction": "bidirectional" if directions == 2 else "forward",
    }
    if call.cell == "rnn_relu":
        attributes["activations"] = ["Relu"] * directions
    w_ih, w_hh, b_ih, b_hh, _, peephole = map(list, zip(*call.weights, strict=True))
    bias = None if first.b_ih is None else torch.cat([_reordered(b_ih, order), _reordered(b_hh, order)], 1)
    lengths = None if lengths is None else lengths.clamp(0, steps)
    state = reference.initial_state(call)
    inputs = [
        call.x,
        _reordered(w_ih, order),
        _reordered(w_hh, order),
        bias,
        None if lengths is None else lengths.int(),
        *state,
    ]
    if first.peephole is not None:
        inputs.append(_reordered(peephole, _PEEPHOLE_ORDER))
    shapes = [[steps, directions, batch, call.hidden], *[list(each.shape) for each in state]]
    y, *finals = torch.onnx.ops.symbolic_multi_out(
        operator, inputs, attributes, dtypes=[call.x.dtype] * len(shapes), shapes=shapes
    )
    if lengths is not None:  # ONNX gives an empty sequence zeros, not its initial state
        finals = [torch.where(lengths[:, None] > 0, final, given) for final, given in zip(finals, state, strict=True)]
    return Results(y.transpose(1, 2).flatten(2), *finals)
