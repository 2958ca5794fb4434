"""Weights from a hand-written LSTM cell."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

Target = TypeVar("Target", nn.LSTM, nn.LSTMCell)


def load_fused_linear(
    module: Target,
    linear: nn.Linear,
    gate_order: Sequence[str],
    *,
    hidden_first: bool = True,
    layer: int = 0,
    reverse: bool = False,
) -> Target:
    """Copy into `module` a cell that is one `nn.Linear` over `cat([h, x])`, and return `module`.

    gate_order: the order of the linear layer's four blocks of rows, such as "figo". g is the candidate.
    hidden_first: False if the cell concatenates `[x, h]`.
    layer, reverse: which part of a stacked or bidirectional LSTM to fill.
    """
    if not isinstance(module, nn.LSTM | nn.LSTMCell):
        raise TypeError(f"load_fused_linear fills an LSTM or an LSTMCell, got {type(module).__name__}")
    if sorted(gate_order) != sorted("ifgo"):
        raise ValueError(f"gate_order must hold each of i, f, g and o once, got {gate_order!r}")
    suffix = f"_l{layer}{'_reverse' * reverse}" if isinstance(module, nn.LSTM) or layer or reverse else ""
    if not hasattr(module, f"weight_ih{suffix}"):
        raise ValueError(f"{module} has no layer {layer}{' in reverse' * reverse}")
    w_ih, w_hh = getattr(module, f"weight_ih{suffix}"), getattr(module, f"weight_hh{suffix}")
    shape = (w_ih.shape[0], w_hh.shape[1] + w_ih.shape[1])
    if linear.weight.shape != shape:
        raise ValueError(f"{module} needs a linear layer whose weight is {shape}, got {tuple(linear.weight.shape)}")
    if linear.bias is not None and not module.bias:
        raise ValueError("the linear layer has a bias, and the module was made with bias=False")

    def reordered(rows: Tensor) -> Tensor:
        gates = dict(zip(gate_order, rows.chunk(4), strict=True))
        return torch.cat([gates[name] for name in "ifgo"])

    with torch.no_grad():
        targets = (w_hh, w_ih) if hidden_first else (w_ih, w_hh)
        for target, part in zip(targets, reordered(linear.weight).split([t.shape[1] for t in targets], 1), strict=True):
            target.copy_(part)
        if module.bias:
            getattr(module, f"bias_hh{suffix}").zero_()
            b_ih = getattr(module, f"bias_ih{suffix}").zero_()
            if linear.bias is not None:
                b_ih.copy_(reordered(linear.bias))
    return module
