"""Formulas for `FlopCounterMode`. Like PyTorch's own, they count only matmuls, and padding as if it were data."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..backend import matmul  # noqa: F401  (defines lstm_triton::matmul)
from ..call import Needs
from ..import_hook import after_import
from .operators import unflatten


def _forward(x: Tensor, weights: Iterable[Tensor]) -> int:
    """Each row of the input meets each matrix of the stack once."""
    return 2 * (x.numel() // x.shape[-1]) * sum(each.numel() for each in weights if each.dim() == 2)


def _stack_forward(save: bool, *arguments: Any, **_: Any) -> int:
    call = unflatten(save, *arguments)
    return _forward(call.x, call.weights)


def _stack_backward(y: Any, kept: Any, dy: Any, dh: Any, dc: Any, wanted: Any, p: float, *rest: Any, **_: Any) -> int:
    """One product for each matrix's operand, and one for its own gradient."""
    call, needs = unflatten(True, *rest), Needs(*wanted)
    unwanted = [] if needs.x else [each.w_ih for each in call.named_weights()[: call.signature.directions]]
    return (1 + needs.weights) * _forward(call.x, call.weights) - _forward(call.x, unwanted)


def _register(flop_counter: ModuleType) -> None:
    ours, aten = torch.ops.lstm_triton, torch.ops.aten
    formulas: dict[Any, Callable[..., int]] = {
        ours.stack_forward: _stack_forward,
        ours.stack_backward: _stack_backward,
        ours.matmul: lambda left, right, *rest, **_: _forward(left, [right]),
        # Our layers fall back on these, for which PyTorch has no formula. cuDNN's last argument says what is wanted.
        aten._cudnn_rnn: lambda x, weights, *rest, **_: _forward(x, weights),
        aten._cudnn_rnn_backward: lambda x, weights, *rest, **_: (1 + rest[-1][3]) * _forward(x, weights),
        aten.mkldnn_rnn_layer: lambda x, w_ih, w_hh, *rest, **_: _forward(x, [w_ih, w_hh]),
        aten.mkldnn_rnn_layer_backward: lambda x, w_ih, w_hh, *rest, **_: 2 * _forward(x, [w_ih, w_hh]),
    }
    for operator, formula in formulas.items():
        if operator not in flop_counter.flop_registry:
            flop_counter.register_flop_formula(operator, get_raw=True)(formula)


after_import("torch.utils.flop_counter", _register)  # importing it here would import Triton
