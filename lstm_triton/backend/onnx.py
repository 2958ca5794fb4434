"""Each layer as one of ONNX's own recurrent nodes, during `torch.onnx.export`."""

from typing import Any

import torch
from torch import Tensor

from ..call import Call, Result, Signature
from .layers import layer_by_layer
from .reference import within

NAME = "onnx"


def obstacle(signature: Signature) -> str | None:
    s = signature
    if s.cell.onnx is None or s.is_cell or s.trace or s.packed or s.reset or s.projected:
        return "ONNX has no node for this call"
    return None


def _run_layer(call: Call) -> Result:
    s, lengths, steps, x = call.signature, call.sequences.lengths, call.steps, call.x
    node, weights = s.cell.onnx, call.named_weights()
    assert node is not None

    def reordered(name: str, order: tuple[int, ...] = node.gate_order) -> Tensor:
        """The directions stacked, with their gates in `order`."""
        gates = torch.stack([getattr(w, name) for w in weights]).to(s.dtype).chunk(len(order), 1)
        return torch.cat([gates[index] for index in order], 1)

    direction = "bidirectional" if s.directions == 2 else "forward"
    attributes: dict[str, Any] = {**node.attributes, "hidden_size": s.hidden, "direction": direction}
    if node.activations:
        attributes["activations"] = list(node.activations * s.directions)
    if lengths is not None:
        x, lengths = torch.where(within(lengths, steps), x, 0), lengths.clamp(0, steps)
    bias = torch.cat([reordered("b_ih"), reordered("b_hh")], 1) if s.bias else None
    states = [each.to(s.dtype) for each in call.states_or_zeros()]
    inputs = [
        x.to(s.dtype),
        reordered("w_ih"),
        reordered("w_hh"),
        bias,
        None if lengths is None else lengths.int(),
        *states,
    ]
    if s.cell.peepholes:
        inputs.append(reordered("peephole", node.peephole_order))
    shapes = [[steps, s.directions, call.batch, s.hidden], *[list(each.shape) for each in states]]
    y, *final = torch.onnx.ops.symbolic_multi_out(
        node.operator, inputs, attributes, dtypes=[s.dtype] * len(shapes), shapes=shapes
    )
    if lengths is not None:  # ONNX gives an empty sequence zeros, not its initial state
        final = [torch.where(lengths[:, None] > 0, *pair) for pair in zip(final, states, strict=True)]
    return Result(y.transpose(1, 2).flatten(2), [each.to(s.state_dtype) for each in final])


def run(call: Call) -> Result:
    return layer_by_layer(_run_layer, call)
